# @package _global_
# nemo-lite train experiment=sft_glm_4_7_flash_8gpus data.train=chats.jsonl
# SFT of all weights of GLM-4.7-Flash, on eight GPUs of 80 GB. Its memory is planned, and not measured.
defaults:
  - sft

model:
  path: zai-org/GLM-4.7-Flash
  recompute: full
data:
  max_length: 4096
parallel:
  tp: 4
  ep: 8
trainer:
  devices: 8
