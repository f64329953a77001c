# SAC on MuJoCo's Hopper. Three-step returns get it past standing still sooner.
model:
  class_path: SAC
  init_args:
    learning_rate: 3e-4
    net_arch: [256, 256]
    buffer_size: 1_000_000
    batch_size: 256
    learning_starts: 10_000
    tau: 0.005
    return_steps: 3
data:
  env: Hopper-v5
trainer:
  max_steps: 1_000_000
  val_check_interval: 10_000
