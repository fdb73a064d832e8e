# @package _global_
# nemo-lite train experiment=sft_30b_a3b_8gpus data.train=chats.jsonl
# SFT of all weights of Qwen3-30B-A3B, on eight GPUs of 80 GB. Its memory is planned, and not measured.
defaults:
  - sft

model:
  path: Qwen/Qwen3-30B-A3B
  recompute: full
data:
  max_length: 4096
parallel:
  tp: 4
  ep: 8
trainer:
  devices: 8
