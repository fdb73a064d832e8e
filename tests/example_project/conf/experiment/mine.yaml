# @package _global_
# nemo-lite train --config-dir conf experiment=mine
defaults:
  - override /task: dpo
  - override /loss: exponential
  - override /callbacks: history

data:
  global_batch_size: 8
trainer:
  max_steps: 4
