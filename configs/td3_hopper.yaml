# TD3 on MuJoCo's Hopper. Without SAC's wide noise it is easily trapped: into standing still by a
# longer horizon, or into one dive and a fall. Smooth units and a decaying actor get more seeds out.
# Once it hops, a short horizon lets it trade its balance for speed, so gamma rises over the run.
model:
  class_path: TD3
  init_args:
    learning_rate: {kind: linear, start: 1e-3, end: 0}
    optimizer: AdamW
    weight_decay: 0.5
    critic_weight_decay: 0
    gamma: {kind: cosine, start: 0.99, end: 0.996}
    net_arch: [128, 128]
    activation: ELU
    buffer_size: 1_000_000
    batch_size: 128
    learning_starts: 5_000
    gradient_steps: 2
    tau: 0.02
    return_steps: 3
    action_noise: {kind: gaussian, sigma: 0.2}
data:
  env: Hopper-v5
  num_envs: 4
  normalize_obs: true
  eval_episodes: 5
  normalize_reward: false
trainer:
  max_steps: 1_000_000
  val_check_interval: 10_000
