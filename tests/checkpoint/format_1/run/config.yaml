config_version: 1
checkpoint:
  every_n_steps: null
  every_minutes: 30
  keep_last: 2
  monitor: null
  mode: auto
  background: false
resume: auto
seed: 42
output_dir: run
cache_dir: null
sweep_metric: null
task:
  name: sft
loss: {}
model:
  path: model
  revision: null
  random_init: false
  reset_head: false
  trust_remote_code: false
  backend: auto
  recompute: none
data:
  train: rows.jsonl
  val: null
  test: null
  val_fraction: null
  encoding: utf-8-sig
  columns: {}
  max_length: null
  overlong: drop
  chat_template: null
  chat_template_kwargs: {}
  train_on: assistant
  num_workers: null
  shuffle: true
  global_batch_size: 4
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
  eps: 0.001
  weight_decay: 0.0
  clip_grad: 1.0
  schedule: cosine
  warmup_steps: 0
peft:
  name: none
trainer:
  accelerator: cpu
  devices: 2
  num_nodes: 1
  max_steps: 5
  max_epochs: null
  val_check_interval: null
  log_every_n_steps: 1
  enable_progress_bar: true
callbacks: {}
logger: {}
