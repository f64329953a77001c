# FlashSAC on MuJoCo's Hopper, sized for one CPU core. On a GPU, add flashsac_gpu.yaml.
model:
  class_path: FlashSAC
  init_args:
    net_arch: [128, 128]
    actor_network: {class_path: FlashNetwork, init_args: {residual: false}}
    critic_network: {class_path: FlashNetwork, init_args: {residual: false}}
    n_bins: 51
    learning_rate: {kind: cosine, start: 1e-3, end: 3e-4}
    batch_size: 128
    learning_starts: 5_000
    gradient_steps: -1
    return_steps: 3
data:
  env: Hopper-v5
  num_envs: 4
  eval_episodes: 5
  normalize_obs: false
trainer:
  max_steps: 200_000
  val_check_interval: 10_000
