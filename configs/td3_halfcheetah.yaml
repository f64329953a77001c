# TD3 on MuJoCo's HalfCheetah. It cannot fall, so a short horizon is enough, and is learned sooner.
model:
  class_path: TD3
  init_args:
    learning_rate: 1e-3
    gamma: 0.98
    net_arch: [128, 128]
    buffer_size: 1_000_000
    batch_size: 256
    learning_starts: 5_000
    gradient_steps: 4
    tau: 0.01
    action_noise: {kind: gaussian, sigma: 0.1}
data:
  env: HalfCheetah-v5
  num_envs: 4
  normalize_obs: true
  eval_episodes: 5
  normalize_reward: false
trainer:
  max_steps: 1_000_000
  val_check_interval: 10_000
