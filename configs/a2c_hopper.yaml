# A2C on MuJoCo's Hopper. With rollouts of 16 steps or fewer it learns only to stand still.
# A long horizon keeps it from trading its balance for speed.
model:
  class_path: A2C
  init_args:
    learning_rate: {kind: linear, start: 3e-3, end: 0}
    optimizer: Adam
    n_steps: 64
    gamma: 0.995
    gae_lambda: 0.98
    ent_coef: 0.01
    normalize_advantage: true
    log_std_init: -0.5
data:
  env: Hopper-v5
  num_envs: 8
  normalize_obs: true
  normalize_reward: true
trainer:
  max_steps: 1_000_000
  val_check_interval: 40_000
