# CartPole with both velocities hidden, which only a policy with memory can solve.
model:
  class_path: RecurrentPPO
  init_args:
    learning_rate: {kind: linear, start: 1e-3, end: 0}
    clip_range: {kind: linear, start: 0.2, end: 0}
    gamma: 0.98
    gae_lambda: 0.8
    n_steps: 32
    batch_size: 256
    n_epochs: 20
    lstm_hidden_size: 64
    net_arch: [64]
    activation: ReLU
data:
  env: CartPole-v1
  wrappers: [{class_path: lightning_rl.SelectObservation, init_args: {indices: [0, 2]}}]
  num_envs: 8
  normalize_obs: true
  normalize_reward: true
trainer:
  max_steps: 150_000
