# PQN balances a pole in under a minute, with no replay and no target network.
model:
  class_path: PQN
  init_args:
    net_arch: [128, 128]
    n_steps: 64
    n_epochs: 4
    batch_size: 128
    q_lambda: 0.95
    learning_rate: {kind: linear, start: 5e-4, end: 0}
    exploration: {kind: linear, start: 1, end: 0.2, steps: 80_000}
data:
  env: CartPole-v1
  num_envs: 32
  normalize_reward: true
  normalize_obs: false
trainer:
  max_steps: 400_000
  val_check_interval: 20_000
  log_every_n_steps: 4_000
