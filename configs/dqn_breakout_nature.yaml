# The settings of Mnih et al. (2015). Its replay takes 7.1 GB. The paper adds 0.01 inside
# RMSprop's square root and torch adds eps outside it, hence 0.1. The paper also sums the loss
# over the batch where this takes the mean, so eps is divided by the batch size of 32.
model:
  class_path: DQN
  init_args:
    learning_rate: 2.5e-4
    optimizer: {class_path: torch.optim.RMSprop, init_args: {alpha: 0.95, eps: 0.003125, centered: true}}
    max_grad_norm: null
    # The paper names no initialization. With PyTorch's, the gradients are so far below eps that the
    # convolutions hardly move in the first 400k steps.
    weight_init: orthogonal
    buffer_size: 1_000_000
    batch_size: 32
    learning_starts: 50_000
    train_freq: 4
    target_update_interval: 10_000  # steps, as in the authors' code; the paper's table says updates
    exploration: {kind: linear, start: 1, end: 0.1, steps: 1_000_000}
data:
  env: ALE/Breakout-v5
  atari: {repeat_action_probability: 0}
  eval_episodes: 30
  eval_deterministic: false  # epsilon 0.05
trainer:
  max_steps: 50_000_000
  val_check_interval: 250_000
