model:
  class_path: DQN
  init_args:
    net_arch:
    - 4
    buffer_size: 40
    batch_size: 4
    learning_starts: 8
    prioritized: true
data:
  eval_episodes: 1
  max_episode_steps: 10
  normalize_obs: true
  env: CartPole-v1
  num_envs: 2
  frame_stack: 2
trainer:
  max_steps: 48
  val_check_interval: 24
seed_everything: 0
