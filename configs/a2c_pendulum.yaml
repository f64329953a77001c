# A2C on Pendulum. A short horizon suits the task.
model:
  class_path: A2C
  init_args:
    learning_rate: {kind: linear, start: 3e-3, end: 0}
    optimizer: Adam
    gamma: 0.9
    gae_lambda: 0.9
    n_steps: 8
    normalize_advantage: true
    activation: ReLU
    log_std_init: -0.5
data:
  env: Pendulum-v1
  num_envs: 32
  normalize_obs: true
  normalize_reward: true
trainer:
  max_steps: 1_000_000
  val_check_interval: 40_000
