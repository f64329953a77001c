# SAC learns to hover in the example tensor environment, in under a minute on a CPU.
model:
  class_path: SAC
  init_args:
    net_arch: [64, 64]
    learning_rate: 2e-3
    gamma: 0.98
    tau: 0.02
    ent_coef: auto_0.1
    return_steps: 3
    learning_starts: 5_000
    gradient_steps: 2
data:
  env: lightning_rl:Quadrotor
  num_envs: 64
  eval_episodes: 64
  normalize_obs: false
  normalize_reward: false
trainer:
  max_steps: 150_000
  val_check_interval: 25_000
  log_every_n_steps: 5_000
