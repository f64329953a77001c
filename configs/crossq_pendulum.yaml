# CrossQ swings a pendulum up in under three minutes on a CPU. Its critics are far narrower than the
# paper's.
model:
  class_path: CrossQ
  init_args:
    net_arch: {pi: [64, 64], qf: [128, 128]}
    gamma: 0.98
    buffer_size: 200_000
data:
  env: Pendulum-v1
  normalize_obs: false
  normalize_reward: false
trainer:
  max_steps: 15_000
  val_check_interval: 1_500
