# python recipes/train.py task=dpo model.path=DIR_OR_HUB_ID data.train=pairs.jsonl
# docs/config.md explains every key.
defaults:
  - _self_
  - task: sft
  - loss: default/${task}
  - model: default
  - data: default
  - parallel: default
  - precision: auto
  - optim: adamw
  - peft: none
  - trainer: default
  - callbacks: none
  - rewards: none
  - logger: tensorboard
  - experiment: null

config_version: 1
checkpoint:
  every_n_steps: null
  every_n_epochs: null
  every_minutes: 30
  keep_last: 2
  monitor: null
  mode: auto
  background: false
  weights_only: false
generate:  # The task decides three defaults: 256 tokens of one greedy reply, unless it trains on its own.
  max_new_tokens: ${nemo_lite.default_generate:max_new_tokens,${task.name},${model.path}}
  temperature: ${nemo_lite.default_generate:temperature,${task.name},${model.path}}
  samples: ${nemo_lite.default_generate:samples,${task.name},${model.path}}
  top_p: 1.0
  top_k: 0  # all
  min_p: 0.0
  stop: []
  min_reward: null
  val_samples: 1
  val_temperature: 0.0
resume: null
seed: 42
output_dir: null  # runs/<task>-<date-time>
cache_dir: null  # $NEMO_LITE_CACHE, else ~/.cache/nemo_lite
sweep_metric: null  # val_loss, or loss without validation; for GRPO the reward
