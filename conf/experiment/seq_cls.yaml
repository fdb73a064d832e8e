# @package _global_
# nemo-lite train experiment=seq_cls model.path=DIR_OR_HUB_ID data.train=rows.csv
defaults:
  - override /task: seq_cls

data:
  val_fraction: 0.1
optim:
  schedule: linear
  warmup_steps: 0.1
  weight_decay: 0.01
checkpoint:
  monitor: val_loss  # the best epoch is the one exported
