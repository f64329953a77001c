# PPO on Pendulum. A short horizon suits the task, but at a gamma of 0.9 some seeds unlearn the swing.
model:
  class_path: PPO
  init_args:
    learning_rate: {kind: linear, start: 1e-3, end: 0}
    gamma: 0.95
    n_steps: 512
    batch_size: 64
    n_epochs: 10
    log_std_init: -0.5
data:
  env: Pendulum-v1
  num_envs: 4
  normalize_obs: true
  normalize_reward: true
trainer:
  max_steps: 200_000
  val_check_interval: 20_000
