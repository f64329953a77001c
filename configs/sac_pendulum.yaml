# SAC swings a pendulum up in a few minutes on a CPU.
model:
  class_path: SAC
  init_args:
    learning_rate: 1e-3
    gamma: 0.98
    buffer_size: 200_000
    learning_starts: 1_000
data:
  env: Pendulum-v1
  normalize_obs: false
  normalize_reward: false
trainer:
  max_steps: 20_000
  val_check_interval: 2_000
