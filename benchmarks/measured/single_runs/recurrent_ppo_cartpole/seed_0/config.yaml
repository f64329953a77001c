seed_everything: 0
model:
  class_path: lightning_rl.RecurrentPPO
  init_args:
    lstm_hidden_size: 64
    n_lstm_layers: 1
    shared_lstm: false
    n_steps: 32
    batch_size: 256
    n_epochs: 20
    clip_range:
      kind: linear
      start: 0.2
      end: 0
      steps: 150000
    clip_range_vf: null
    target_kl: null
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        eps: 1.0e-05
    gae_lambda: 0.8
    ent_coef: 0.0
    vf_coef: 0.5
    normalize_advantage: true
    log_std_init: 0.0
    state_dependent_std: false
    squash: false
    critic_learning_rate: null
    critic_weight_decay: null
    activation: ReLU
    weight_init: orthogonal
    max_grad_norm: 0.5
    learning_rate:
      kind: linear
      start: 0.001
      end: 0
      steps: 150000
    gamma: 0.98
    net_arch:
    - 64
    encoder: null
    weight_decay: 0.0
    max_grad_value: null
    value_loss: mse
data:
  env: CartPole-v1
  env_kwargs: null
  wrappers:
  - class_path: lightning_rl.SelectObservation
    init_args:
      indices:
      - 0
      - 2
  num_envs: 8
  vectorization: auto
  max_episode_steps: null
  normalize_obs: true
  normalize_reward: true
  frame_stack: null
  action_repeat: 1
  pixels: false
  atari: null
  log_info: null
  step_timeout: null
  resume_env: null
  eval_env: null
  eval_episodes: 10
  eval_env_kwargs: null
  eval_seed: null
  eval_deterministic: true
  eval_max_steps: null
trainer:
  max_steps: 150000
  val_check_interval: 10000
  checkpoint_interval: null
  log_every_n_steps: 1000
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
  precision: '32-true'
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
