# @package _global_
# nemo-lite train experiment=dpo model.path=DIR_OR_HUB_ID data.train=pairs.jsonl
defaults:
  - override /task: dpo

data:
  val_fraction: 0.05
optim:
  warmup_steps: 0.1
trainer:
  max_epochs: 1
