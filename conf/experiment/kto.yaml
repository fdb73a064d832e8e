# @package _global_
# nemo-lite train experiment=kto model.path=DIR_OR_HUB_ID data.train=labelled.jsonl
defaults:
  - override /task: kto

data:
  val_fraction: 0.05
optim:
  warmup_steps: 0.1
trainer:
  max_epochs: 1
