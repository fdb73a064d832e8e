name: distill
on_policy: 1.0
reward_timeout: 600  # seconds, for one call of a reward
rollouts_every_n_steps: 10
