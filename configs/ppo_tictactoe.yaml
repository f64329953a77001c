# Tic-tac-toe by self-play. Much entropy keeps rare positions in play. Needs the extra [games].
model:
  class_path: PPO
  init_args:
    learning_rate: {kind: linear, start: 2e-3, end: 0}
    ent_coef: 0.15
    net_arch: [128, 128]
    activation: ReLU
    n_steps: 32
    batch_size: 256
    n_epochs: 4
data:
  env: pettingzoo.classic.tictactoe_v3:raw_env
  num_envs: 64
  self_play: true
  agent_ids: false
  eval_episodes: 64
  normalize_obs: false
  normalize_reward: false
trainer:
  max_steps: 700_000
  val_check_interval: 100_000
