# A2C on MuJoCo's HalfCheetah.
model:
  class_path: A2C
  init_args:
    learning_rate: {kind: linear, start: 7e-4, end: 0}
    n_steps: 8
    gae_lambda: 0.95
    log_std_init: -0.5
data:
  env: HalfCheetah-v5
  num_envs: 8
  normalize_obs: true
  normalize_reward: true
trainer:
  max_steps: 1_000_000
  val_check_interval: 20_000
