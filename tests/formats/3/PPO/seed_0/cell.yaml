model:
  class_path: PPO
  init_args:
    net_arch:
    - 4
    n_steps: 8
    batch_size: 4
data:
  eval_episodes: 1
  max_episode_steps: 10
  normalize_obs: true
  env: Pendulum-v1
  normalize_reward: true
trainer:
  max_steps: 48
  val_check_interval: 24
seed_everything: 0
