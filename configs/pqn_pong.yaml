# PQN on Pong, with the network of dqn_pong. It takes more steps, and each costs far less.
model:
  class_path: PQN
  init_args:
    learning_rate: {kind: linear, start: 5e-4, end: 0, steps: 1_000_000}
    n_steps: 32
    n_epochs: 2
    batch_size: 64
    q_lambda: 0.8
    convolutions: [[16, 8, 4], [32, 4, 2], [32, 3, 1]]
    net_arch: [128]
    exploration: {kind: linear, start: 1, end: 0.01, steps: 100_000}
data:
  env: ALE/Pong-v5
  atari: {repeat_action_probability: 0}
  num_envs: 16
  normalize_images: true
  eval_episodes: 3
trainer:
  max_steps: 600_000
  val_check_interval: 100_000
