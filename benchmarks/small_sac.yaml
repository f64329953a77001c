# The SAC that `offline.py` gives demonstrations to. It learns from few steps, where they matter most.
model:
  class_path: SAC
  init_args:
    learning_rate: {kind: linear, start: 1e-3, end: 0}
    gamma: 0.995
    net_arch: [128, 128]
    buffer_size: 1_000_000
    batch_size: 128
    learning_starts: 5_000
    gradient_steps: 2
    tau: 0.01
    return_steps: 3
data:
  env: Hopper-v5
  num_envs: 4
  normalize_obs: true
  eval_episodes: 5
  normalize_reward: false
trainer:
  max_steps: 1_000_000
  val_check_interval: 10_000
