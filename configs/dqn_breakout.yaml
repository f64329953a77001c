# DQN on Breakout. Its replay takes 3.5 GB.
model:
  class_path: DQN
  init_args:
    learning_rate: 1e-4
    optimizer: {class_path: torch.optim.Adam, init_args: {eps: 1.5e-4}}
    buffer_size: 500_000
    learning_starts: 50_000
    target_update_interval: 4_000
    return_steps: 3
    double: true
    exploration: {kind: linear, start: 1, end: 0.01, steps: 500_000}
data:
  env: ALE/Breakout-v5
trainer:
  max_steps: 10_000_000
  val_check_interval: 100_000
