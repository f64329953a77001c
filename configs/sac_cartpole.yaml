# SAC with Discrete actions balances a pole in about a minute.
model:
  class_path: SAC
  init_args:
    learning_rate: {kind: linear, start: 2e-3, end: 0}
    net_arch: [64, 64]
    buffer_size: 100_000
    batch_size: 64
    train_freq: 2
    tau: 0.02
    return_steps: 3
data:
  env: CartPole-v1
  normalize_obs: true
trainer:
  max_steps: 15_000
  val_check_interval: 2_500
