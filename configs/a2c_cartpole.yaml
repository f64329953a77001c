# A2C balances a pole in under a minute.
model:
  class_path: A2C
  init_args:
    learning_rate: {kind: linear, start: 1e-3, end: 0}
    n_steps: 5
data:
  env: CartPole-v1
  num_envs: 8
  normalize_obs: false
  normalize_reward: false
trainer:
  max_steps: 500_000
  val_check_interval: 20_000
