lr: ${nemo_lite.default_lr:${task.name},${peft.name},${model.path}}
betas: [0.9, 0.999]
eps: 1.0e-8
weight_decay: 0.0
clip_grad: 1.0
schedule: cosine
warmup_steps: 0
decay_steps: 0.1  # for schedule=wsd
min_lr_ratio: 0.0
moments: fp32
offload: false
