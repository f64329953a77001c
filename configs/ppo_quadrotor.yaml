# PPO learns to hover in the example tensor environment, in about a minute on a CPU.
model:
  class_path: PPO
  init_args:
    n_steps: 24
    batch_size: 6144
    n_epochs: 5
    learning_rate: {start: 3e-3, end: 0}
    gamma: 0.98
    log_std_init: -1
data:
  env: lightning_rl:Quadrotor
  num_envs: 1024
  normalize_obs: true
  normalize_reward: true
  eval_episodes: 100
trainer:
  max_steps: 2_000_000
  val_check_interval: 250_000
  log_every_n_steps: 50_000
