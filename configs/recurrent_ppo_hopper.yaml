# RecurrentPPO on MuJoCo's Hopper. A long horizon keeps it from trading its balance for speed.
model:
  class_path: RecurrentPPO
  init_args:
    learning_rate: {kind: linear, start: 5e-4, end: 0}
    gamma: 0.996
    n_steps: 64
    batch_size: 256
    n_epochs: 10
    lstm_hidden_size: 64
    net_arch: [64]
    log_std_init: -0.5
data:
  env: Hopper-v5
  num_envs: 32
  normalize_obs: true
  normalize_reward: true
trainer:
  max_steps: 1_000_000
  val_check_interval: 20_000
