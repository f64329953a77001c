model:
  class_path: TD3
  init_args:
    net_arch:
    - 4
    buffer_size: 40
    batch_size: 4
    learning_starts: 8
    action_noise:
      kind: ou
data:
  eval_episodes: 1
  max_episode_steps: 10
  normalize_obs: true
  env: Pendulum-v1
trainer:
  max_steps: 48
  val_check_interval: 24
seed_everything: 0
