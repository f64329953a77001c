# PPO balances a pole in under a minute.
model:
  class_path: PPO
  init_args:
    learning_rate: {kind: linear, start: 1e-3, end: 0}
    clip_range: {kind: linear, start: 0.2, end: 0}
    gamma: 0.98
    gae_lambda: 0.8
    n_steps: 32
    batch_size: 256
    n_epochs: 20
data:
  env: CartPole-v1
  num_envs: 8
  normalize_obs: false
  normalize_reward: false
trainer:
  max_steps: 100_000
