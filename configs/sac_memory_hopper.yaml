# Hopper with its positions only. Otherwise this is sac_hopper, for a quarter of the steps.
model:
  class_path: SAC
  init_args:
    memory: {class_path: Window, init_args: {steps: 4}}
    sequence_length: 1
    learning_rate: {kind: cosine, start: 1e-3, end: 0}
    gamma: {kind: linear, start: 0.99, end: 0.995}
    net_arch: [128, 128]
    critic_network: {class_path: MLP, init_args: {norm: layer}}
    buffer_size: 200_000
    batch_size: 128
    learning_starts: 10_000
    train_freq: 8
    gradient_steps: 8
    policy_delay: 2
    tau: 0.01
    return_steps: 3
    ent_coef: auto_0.01
    target_entropy: -1.5
data:
  env: Hopper-v5
  wrappers: [{class_path: lightning_rl.SelectObservation, init_args: {indices: [0, 1, 2, 3, 4]}}]
  num_envs: 4
  normalize_obs: true
  normalize_reward: true
  eval_episodes: 10
trainer:
  max_steps: 200_000
  val_check_interval: 25_000
