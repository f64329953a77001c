# Rainbow's parts on Pong, with quantiles in place of its fixed bins: double, dueling, n-step returns,
# priorities and noisy layers. The network is sized for a CPU, as in dqn_pong.
model:
  class_path: QRDQN
  init_args:
    learning_rate: 3e-4
    buffer_size: 100_000
    learning_starts: 10_000
    train_freq: 1
    target_update_interval: 1_000
    n_quantiles: 32
    double: true
    dueling: true
    return_steps: 5
    prioritized: {alpha: 0.5, beta: {start: 0.4, end: 1}}
    noisy: true
    convolutions: [[16, 8, 4], [32, 4, 2], [32, 3, 1]]
    net_arch: [128]
data:
  env: ALE/Pong-v5
  atari: {repeat_action_probability: 0}
  num_envs: 4
  normalize_images: true
  eval_episodes: 3
trainer:
  max_steps: 200_000
  val_check_interval: 25_000
