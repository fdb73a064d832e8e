name: grpo
scale_rewards: group
mask_truncated: false
steps_per_generation: 1
sampler_correction: 2.0
replay_routes: true
tools: []
environment: null
max_turns: null
reward_timeout: 600  # seconds, for one call of a reward or a tool
rollouts_every_n_steps: 10
