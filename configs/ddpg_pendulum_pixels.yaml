# DDPG on Pendulum from rendered frames alone, with the ideas of DrQ-v2 (Yarats et al., 2022).
model:
  class_path: DDPG
  init_args:
    learning_rate: 3e-4
    gamma: 0.95
    tau: 0.01
    buffer_size: 100_000
    batch_size: 32
    learning_starts: 1_000
    train_freq: 2
    return_steps: 3
    random_shift: 2
    weight_init: orthogonal
    action_noise: {kind: gaussian, sigma: {kind: linear, start: 1.0, end: 0.1, steps: 15_000}}
data:
  env: Pendulum-v1
  pixels: true
  action_repeat: 2
  normalize_reward: false
trainer:
  max_steps: 30_000
  val_check_interval: 2_000
