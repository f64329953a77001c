# PPO on MuJoCo's HalfCheetah.
model:
  class_path: PPO
  init_args:
    learning_rate: {kind: linear, start: 3e-4, end: 0}
    n_steps: 512
    batch_size: 64
    n_epochs: 10
    log_std_init: -0.5
data:
  env: HalfCheetah-v5
  num_envs: 4
  normalize_obs: true
  normalize_reward: true
trainer:
  max_steps: 1_000_000
  val_check_interval: 20_000
