# @package _global_
# nemo-lite train experiment=grpo_math data.train=gsm8k_train.jsonl
# GRPO of all weights of Qwen2.5-1.5B on GSM8K's file as it is published, on one GPU of 80 GB.
defaults:
  - override /task: grpo
  - override /rewards: math

model:
  path: Qwen/Qwen2.5-1.5B-Instruct
data:
  columns: {query: question, response: answer}
  max_length: 512
  val_fraction: 0.05
loss:
  epsilon_high: 0.28  # DAPO's
optim:
  schedule: constant
  warmup_steps: 0.03
trainer:
  devices: 1
  max_epochs: 1
  val_check_interval: 20
checkpoint:
  monitor: val_reward
