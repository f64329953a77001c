# SAC on MuJoCo's Hopper, in about ten minutes of one core. A step costs a tenth of an update, so it
# collects four steps for each, and keeps only the recent ones, which show the present gait. The
# horizon grows and the rate falls as it speeds up, so that it does not trade its balance for speed.
model:
  class_path: SAC
  init_args:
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
  num_envs: 4
  normalize_obs: true
  normalize_reward: true
  eval_episodes: 10
trainer:
  max_steps: 800_000
  val_check_interval: 25_000
