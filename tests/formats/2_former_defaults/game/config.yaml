seed_everything: 0
model:
  class_path: lightning_rl.A2C
  init_args:
    random_action_rates: null
    n_steps: 4
    gae_lambda: 1.0
    normalize_advantage: false
    learning_rate: 0.0007
    optimizer:
      class_path: torch.optim.RMSprop
      init_args:
        alpha: 0.99
        eps: 1.0e-05
    ent_coef: 0.0
    vf_coef: 0.5
    log_std_init: 0.0
    state_dependent_std: false
    squash: false
    use_sde: false
    sde_sample_freq: -1
    critic_network: null
    share_encoder: null
    critic_learning_rate: null
    critic_weight_decay: null
    critic_warmup: 0
    activation: Tanh
    weight_init: orthogonal
    max_grad_norm: 0.5
    gamma: 0.99
    net_arch:
    - 4
    actor_network: null
    convolutions:
    - - 1
      - 8
      - 8
    image_features: 2
    encoder: null
    weight_decay: 0.0
    max_grad_value: null
    value_loss: mse
data:
  env: ALE/Pong-v5
  dataset: null
  env_kwargs: null
  wrappers: null
  num_envs: 1
  vectorization: auto
  num_workers: null
  max_episode_steps: null
  normalize_obs: false
  normalize_images: false
  normalize_reward: false
  frame_stack: null
  action_repeat: 1
  pixels: false
  atari:
    screen_size: 36
  critic_only: null
  actor_only: null
  curriculum: null
  log_info: null
  step_timeout: null
  resume_env: null
  eval_env: null
  eval_episodes: 1
  eval_env_kwargs: null
  eval_scenarios: null
  eval_seed: null
  eval_deterministic: true
  eval_max_steps: 5
trainer:
  max_steps: 16
  val_check_interval: 8
  checkpoint_interval: null
  log_every_n_steps: 1000
  monitor: null
  stop_reward: null
  max_episodes: null
  max_time: null
  compile: auto
  threads: null
  default_root_dir: checkpoints
  accelerator: auto
  devices: auto
  num_nodes: 1
  strategy: auto
  precision: 32-true
  logger: true
  callbacks: []
  plugins: null
  profiler: null
  max_epochs: null
  min_epochs: null
  min_steps: null
  enable_checkpointing: true
  enable_progress_bar: true
  enable_model_summary: false
  deterministic: null
  benchmark: null
  detect_anomaly: false
