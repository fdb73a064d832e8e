# @package _global_
# nemo-lite train experiment=sft_lora model.path=DIR_OR_HUB_ID data.train=chats.jsonl
defaults:
  - sft
  - override /peft: lora
