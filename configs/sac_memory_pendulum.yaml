# Pendulum with its velocity hidden, which a GRU has to infer.
model:
  class_path: SAC
  init_args:
    memory: {class_path: GRU, init_args: {size: 64}}
    sequence_length: 8
    burn_in: 8
    learning_rate: {kind: linear, start: 2e-3, end: 0}
    gamma: 0.98
    net_arch: [64, 64]
    buffer_size: 30_000
    train_freq: 8
    gradient_steps: 8
    return_steps: 3
    tau: 0.02
    ent_coef: auto_0.1
data:
  env: Pendulum-v1
  wrappers: [{class_path: lightning_rl.SelectObservation, init_args: {indices: [0, 1]}}]
  num_envs: 2
  normalize_reward: true
  normalize_obs: false
trainer:
  max_steps: 30_000
  val_check_interval: 3_000
