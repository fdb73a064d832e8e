name: dpo
rpo_alpha: null
reward_timeout: 600  # seconds, for one call of a reward
