# SAC drives up the hill of MountainCarContinuous. Noise that is drawn anew for each step cancels out
# and never reaches the flag. gSDE holds its noise for 32 steps, and does.
model:
  class_path: SAC
  init_args:
    use_sde: true
    log_std_init: -3.67
    net_arch: [64, 64]
    ent_coef: 0.1
    gamma: 0.9999
    tau: 0.01
    buffer_size: 50_000
    batch_size: 512
    learning_starts: 0
    train_freq: 32
    gradient_steps: 32
data:
  env: MountainCarContinuous-v0
  normalize_obs: false
  normalize_reward: false
trainer:
  max_steps: 30_000
  val_check_interval: 3_000
