# Connect Four by self-play. With little entropy it meets too few positions to learn to block.
# Needs the extra [games].
model:
  class_path: PPO
  init_args:
    learning_rate: {kind: linear, start: 2.5e-3, end: 0}
    ent_coef: 0.25
    clip_range: 0.3
    gamma: 0.9
    gae_lambda: 0.5
    convolutions: [[64, 4, 1]]
    image_features: 128
    net_arch: []
    n_steps: 32
    batch_size: 256
    n_epochs: 2
data:
  env: pettingzoo.classic.connect_four_v3:raw_env
  num_envs: 128
  self_play: {every: 50_000, latest: 0.9}
  agent_ids: false
  eval_episodes: 64
  normalize_obs: false
  normalize_reward: false
trainer:
  max_steps: 1_500_000
  val_check_interval: 250_000
