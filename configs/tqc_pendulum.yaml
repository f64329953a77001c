# TQC swings a pendulum up in two minutes on a CPU.
model:
  class_path: TQC
  init_args:
    net_arch: [64, 64]
    learning_rate: 2e-3
    gamma: 0.98
    buffer_size: 200_000
data:
  env: Pendulum-v1
  normalize_obs: false
  normalize_reward: false
trainer:
  max_steps: 15_000
  val_check_interval: 1_500
