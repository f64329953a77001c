# DQN on Breakout, with a network and a length that suit a CPU. `dqn_breakout_nature.yaml` is the
# full-size run. Normalized, the bricks and the score stand out as much as the ball. The shifts, the
# weight decay and the whole replay are there to keep the network from memorizing them.
model:
  class_path: DQN
  init_args:
    learning_rate: {kind: linear, start: 6e-4, end: 0}
    optimizer: {class_path: torch.optim.AdamW, init_args: {eps: 1.5e-4}}
    weight_decay: 0.1
    buffer_size: 450_000
    learning_starts: 10_000
    train_freq: 1
    target_update_interval: 2_000
    return_steps: 5
    random_shift: 2
    dueling: true
    convolutions: [[16, 8, 4], [32, 4, 2], [32, 3, 1]]
    net_arch: [128]
    exploration: {kind: linear, start: 1, end: 0.01, steps: 50_000}
data:
  env: ALE/Breakout-v5
  atari: {repeat_action_probability: 0}
  num_envs: 8
  normalize_images: true
  eval_episodes: 5
trainer:
  max_steps: 450_000
  val_check_interval: 25_000
