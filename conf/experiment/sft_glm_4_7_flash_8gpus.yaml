# @package _global_
# nemo-lite train experiment=sft_glm_4_7_flash_8gpus data.train=chats.jsonl
# SFT of all weights of GLM-4.7-Flash, on eight GPUs of 80 GB. Its memory is planned, and not measured.
defaults:
  - sft

model:
  path: zai-org/GLM-4.7-Flash
  recompute: 6
data:
  max_length: 4096
  micro_batch_tokens: 8192
optim:
  moments: bf16  # In fp32 they would leave little room for activations.
parallel:
  pp: 2
  vpp: 4
  ep: 4
trainer:
  devices: 8
