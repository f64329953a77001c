model:
  class_path: RecurrentPPO
  init_args:
    net_arch:
    - 4
    n_steps: 4
    batch_size: 4
    lstm_hidden_size: 4
data:
  eval_episodes: 1
  max_episode_steps: 10
  normalize_obs: true
  env: CartPole-v1
  num_envs: 2
trainer:
  max_steps: 48
  val_check_interval: 24
seed_everything: 0
