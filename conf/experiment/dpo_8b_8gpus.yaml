# @package _global_
# nemo-lite train experiment=dpo_8b_8gpus data.train=pairs.jsonl
# DPO of all weights of an 8B model, on eight GPUs of 80 GB. Its memory is planned, and not measured.
defaults:
  - dpo

model:
  path: meta-llama/Llama-3.1-8B-Instruct
data:
  max_length: 4096
  global_batch_size: 64
parallel:
  gtp: 4
trainer:
  devices: 8
