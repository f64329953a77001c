# DDPG on Hopper from rendered frames alone, with the ideas of DrQ-v2 (Yarats et al., 2022). It
# needs OpenGL, and a GPU is advisable.
model:
  class_path: DDPG
  init_args:
    learning_rate: 1e-4
    tau: 0.01
    net_arch: [1024, 1024]
    buffer_size: 500_000
    batch_size: 256
    learning_starts: 4_000
    train_freq: 2
    return_steps: 3
    random_shift: 4
    weight_init: orthogonal
    action_noise: {kind: gaussian, sigma: {kind: linear, start: 1.0, end: 0.1, steps: 250_000}}
data:
  env: Hopper-v5
  pixels: true
  action_repeat: 2
  normalize_reward: false
trainer:
  max_steps: 1_000_000
  val_check_interval: 20_000
