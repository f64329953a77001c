# DDPG on MuJoCo's Hopper.
model:
  class_path: DDPG
  init_args:
    learning_rate: 1e-3
    net_arch: [256, 256]
    buffer_size: 1_000_000
    batch_size: 256
    learning_starts: 10_000
    tau: 0.005
    action_noise: {kind: gaussian, sigma: 0.1}
data:
  env: Hopper-v5
trainer:
  max_steps: 1_000_000
  val_check_interval: 10_000
