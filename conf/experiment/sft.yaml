# @package _global_
# nemo-lite train experiment=sft model.path=DIR_OR_HUB_ID data.train=chats.jsonl
data:
  val_fraction: 0.05
  global_batch_size: 64
optim:
  warmup_steps: 0.03
trainer:
  max_epochs: 2
