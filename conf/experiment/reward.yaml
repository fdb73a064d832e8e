# @package _global_
# nemo-lite train experiment=reward model.path=DIR_OR_HUB_ID data.train=pairs.jsonl
defaults:
  - override /task: reward

loss:
  center_rewards_coefficient: 0.01  # keeps the scores near 0
data:
  val_fraction: 0.05
optim:
  schedule: linear
  warmup_steps: 0.03
trainer:
  max_epochs: 1
