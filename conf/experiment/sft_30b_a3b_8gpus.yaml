# @package _global_
# nemo-lite train experiment=sft_30b_a3b_8gpus data.train=chats.jsonl
# SFT of all weights of Qwen3-30B-A3B, on eight GPUs of 80 GB. One rank was timed, with simulated links.
defaults:
  - sft

model:
  path: Qwen/Qwen3-30B-A3B
  recompute: 5
data:
  max_length: 4096
  micro_batch_tokens: 8192
optim:
  moments: bf16  # In fp32 they would leave little room for activations.
parallel:
  ep: 8
trainer:
  devices: 8
