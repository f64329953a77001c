# A2C on MuJoCo's HalfCheetah. A short horizon and small first moves suit the task.
model:
  class_path: A2C
  init_args:
    learning_rate: {kind: linear, start: 3e-3, end: 0}
    optimizer: Adam
    gamma: 0.98
    gae_lambda: 0.92
    n_steps: 32
    normalize_advantage: true
    log_std_init: -1
data:
  env: HalfCheetah-v5
  num_envs: 16
  normalize_obs: true
  normalize_reward: true
  eval_episodes: 5
trainer:
  max_steps: 1_000_000
  val_check_interval: 40_000
