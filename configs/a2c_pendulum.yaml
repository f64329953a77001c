# A2C on Pendulum. Leave the advantages as they are: normalized, they stay large once the pendulum
# is up, and many seeds then unlearn the swing from some starts.
model:
  class_path: A2C
  init_args:
    learning_rate: {kind: linear, start: 1e-3, end: 0}
    optimizer: Adam
    gamma: 0.95
    gae_lambda: 0.9
    n_steps: 8
    activation: ReLU
data:
  env: Pendulum-v1
  num_envs: 32
  normalize_obs: true
  normalize_reward: true
trainer:
  max_steps: 1_000_000
  val_check_interval: 40_000
