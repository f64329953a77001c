# PPO on Pong. A GPU is advisable.
model:
  class_path: PPO
  init_args:
    learning_rate: {kind: linear, start: 2.5e-4, end: 0}
    clip_range: {kind: linear, start: 0.1, end: 0}
    n_steps: 128
    batch_size: 256
    n_epochs: 4
    ent_coef: 0.01
data:
  env: ALE/Pong-v5
  atari: {repeat_action_probability: 0}
  num_envs: 8
trainer:
  max_steps: 10_000_000
  val_check_interval: 100_000
