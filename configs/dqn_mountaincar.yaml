# DQN drives up the hill of MountainCar, which random actions never do. Where every step costs the
# same, the states that it has not seen keep the highest values, and so it seeks them out.
model:
  class_path: DQN
  init_args:
    learning_rate: {kind: linear, start: 3e-3, end: 0}
    net_arch: [128, 128]
    gamma: 0.98
    buffer_size: 20_000
    batch_size: 128
    return_steps: 3
    train_freq: 16
    gradient_steps: 6
    target_update_interval: 400
    exploration: {kind: linear, start: 1, end: 0.05, steps: 15_000}
data:
  env: MountainCar-v0
trainer:
  max_steps: 120_000
  val_check_interval: 6_000
