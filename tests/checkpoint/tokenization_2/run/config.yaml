config_version: 1
checkpoint:
  every_n_steps: null
  every_n_epochs: null
  every_minutes: 30
  keep_last: 1
  monitor: val_reward_chosen
  mode: max
  background: false
generate:
  max_new_tokens: 256
  temperature: 0.0
  top_p: 1.0
  samples: 1
resume: auto
seed: 42
output_dir: run
cache_dir: null
sweep_metric: null
task:
  name: dpo
  rpo_alpha: 1
loss:
  _target_: nemo_lite.losses.SigmoidLoss
  beta: 0.1
  ld_alpha: null
  f_divergence_type: reverse_kl
  f_alpha_divergence_coef: 0.5
model:
  path: model
  revision: null
  random_init: false
  reset_head: false
  trust_remote_code: false
  backend: auto
  recompute: none
  quantize: null
  reference: null
  router_aux_loss_coef: 0.0
  freeze: []
  new_tokens: []
data:
  train: train.jsonl
  val: val.jsonl
  test: null
  val_fraction: null
  encoding: utf-8-sig
  columns: {}
  sample_by: line
  weights: null
  max_rows: null
  max_length: null
  overlong: drop
  chat_template: null
  chat_template_kwargs: {}
  train_on: assistant
  num_workers: null
  shuffle: true
  global_batch_size: 3
  padding_free: true
  share_prompt: true
  micro_batch_tokens: null
  micro_batch_size: null
  pad_seq_length_to_mult: null
parallel:
  tp: 1
  cp: 1
  pp: 1
  gtp: 1
  ep: 1
  expert_tp: 1
  sequence_parallel: null
  order:
  - tp
  - cp
  - gtp
  - dp
  - pp
  groups: {}
  group_builder: grid
  all_reduce: native
  overlap_grad_reduce: false
  overlap_param_gather: false
  timeout_minutes: 30
precision:
  name: auto
optim:
  lr: 0.01
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-08
  weight_decay: 0.0
  clip_grad: 1.0
  schedule: cosine
  warmup_steps: 0
  decay_steps: 0.1
  min_lr_ratio: 0.0
peft:
  name: lora
  rank: 2
  alpha: 32
  targets:
  - q_proj
  - k_proj
  - v_proj
  - o_proj
  - gate_proj
  - up_proj
  - down_proj
  modules_to_save: []
trainer:
  accelerator: cpu
  devices: 1
  num_nodes: 1
  max_steps: 4
  max_epochs: null
  val_check_interval: null
  log_every_n_steps: 1
  enable_progress_bar: true
callbacks: {}
logger: {}
