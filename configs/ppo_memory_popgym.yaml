# POPGym's RepeatPreviousEasy: name the suit of the card four steps ago. Needs `pip install popgym`.
model:
  class_path: PPO
  init_args:
    memory: {class_path: GRU, init_args: {size: 64}}
    learning_rate: {kind: linear, start: 3e-3, end: 0}
    gamma: 0.5
    net_arch: [64]
    n_steps: 64
    batch_size: 256
    n_epochs: 4
    ent_coef: 0.01
data:
  env: popgym.envs.repeat_previous:RepeatPreviousEasy
  num_envs: 16
  normalize_reward: true
trainer:
  max_steps: 200_000
  val_check_interval: 20_000
