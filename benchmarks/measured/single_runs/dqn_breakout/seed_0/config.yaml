seed_everything: 0
model:
  class_path: lightning_rl.DQN
  init_args:
    exploration:
      kind: linear
      start: 1
      end: 0.01
      steps: 50000
    target_update_interval: 2000
    double: false
    dueling: true
    learning_rate:
      kind: linear
      start: 0.0006
      end: 0
      steps: 450000
    batch_size: 32
    train_freq: 1
    tau: 1.0
    max_grad_norm: 10.0
    value_loss: huber
    buffer_size: 450000
    learning_starts: 10000
    gradient_steps: 1
    return_steps: 5
    prioritized: false
    random_shift: 2
    gamma: 0.99
    net_arch:
    - 128
    convolutions:
    - - 16
      - 8
      - 4
    - - 32
      - 4
      - 2
    - - 32
      - 3
      - 1
    activation: ReLU
    weight_init: pytorch
    encoder: null
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        eps: 0.00015
    weight_decay: 0.1
    max_grad_value: null
data:
  env: ALE/Breakout-v5
  env_kwargs: null
  wrappers: null
  num_envs: 8
  vectorization: auto
  max_episode_steps: null
  normalize_obs: false
  normalize_images: true
  normalize_reward: false
  frame_stack: null
  action_repeat: 1
  pixels: false
  atari: null
  log_info: null
  step_timeout: null
  resume_env: null
  eval_env: null
  eval_episodes: 5
  eval_env_kwargs: null
  eval_seed: null
  eval_deterministic: true
  eval_max_steps: null
trainer:
  max_steps: 450000
  val_check_interval: 25000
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
