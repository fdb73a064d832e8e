# @package _global_
# nemo-lite train experiment=qlora_8b_24gb data.train=chats.jsonl
# SFT of an 8B model with QLoRA, on one GPU of 24 GB.
defaults:
  - sft_lora

model:
  path: meta-llama/Llama-3.1-8B-Instruct
  quantize: nf4
  recompute: full
data:
  max_length: 4096
  global_batch_size: 16
trainer:
  devices: 1
