# @package _global_
# nemo-lite train experiment=distill_8b_to_1_7b data.train=chats.jsonl
# Qwen3-8B teaches Qwen3-1.7B on the student's own replies, on one GPU of 80 GB.
defaults:
  - sft
  - override /task: distill

model:
  path: Qwen/Qwen3-1.7B
  teacher: Qwen/Qwen3-8B
data:
  max_length: 2048
generate:
  max_new_tokens: 2048
trainer:
  devices: 1
