# DQN balances a pole in about a minute.
model:
  class_path: DQN
  init_args:
    learning_rate: 2.3e-3
    net_arch: [256, 256]
    buffer_size: 100_000
    batch_size: 64
    learning_starts: 1_000
    train_freq: 256
    gradient_steps: 128
    target_update_interval: 256
    exploration: {kind: linear, start: 1, end: 0.04, steps: 8_000}
data:
  env: CartPole-v1
  normalize_obs: false
  normalize_reward: false
trainer:
  max_steps: 50_000
  val_check_interval: 2_500
