# PPO on MuJoCo's HalfCheetah. A short horizon and small first moves suit the task.
model:
  class_path: PPO
  init_args:
    learning_rate: {kind: linear, start: 6e-4, end: 0}
    gamma: 0.98
    gae_lambda: 0.92
    n_steps: 256
    batch_size: 128
    n_epochs: 10
    log_std_init: -1
data:
  env: HalfCheetah-v5
  num_envs: 8
  normalize_obs: true
  normalize_reward: true
  eval_episodes: 5
trainer:
  max_steps: 1_000_000
  val_check_interval: 40_000
