name: kto
reward_timeout: 600  # seconds, for one call of a reward
