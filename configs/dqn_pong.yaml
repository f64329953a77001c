# DQN on Pong, with a network small enough for a CPU. Normalized pixels, five-step returns and
# dueling streams make it learn early.
model:
  class_path: DQN
  init_args:
    learning_rate: 3e-4
    optimizer: {class_path: torch.optim.Adam, init_args: {eps: 1.5e-4}}
    buffer_size: 100_000
    learning_starts: 10_000
    train_freq: 1
    target_update_interval: 1_000
    return_steps: 5
    dueling: true
    convolutions: [[16, 8, 4], [32, 4, 2], [32, 3, 1]]
    net_arch: [128]
    exploration: {kind: linear, start: 1, end: 0.01, steps: 50_000}
data:
  env: ALE/Pong-v5
  atari: {repeat_action_probability: 0}
  num_envs: 4
  normalize_images: true
  eval_episodes: 3
trainer:
  max_steps: 200_000
  val_check_interval: 25_000
