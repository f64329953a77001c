# SAC with Discrete actions balances a pole in about a minute.
model:
  class_path: SAC
  init_args:
    learning_rate: {kind: linear, start: 2e-3, end: 0}
    net_arch: [64, 64]
    buffer_size: 50_000
    batch_size: 64
    train_freq: 8
    gradient_steps: 8
    tau: 0.02
    return_steps: 5
    ent_coef: auto_0.1
data:
  env: CartPole-v1
  num_envs: 4
  normalize_obs: true
  normalize_reward: false
trainer:
  max_steps: 80_000
  val_check_interval: 10_000
