# The start of each preset that is too long for a CPU, to see whether it learns. A schedule that would span
# the run is given the length of the whole run. On one core, the Hopper runs and PPO on
# Breakout take 25 minutes each, PPO on Pong 75, and DQN a little over two hours.
seeds: [0]
set: {trainer.threads: 1}
variants:
  ppo_pong:
    base: ppo_pong.yaml
    set:
      model.learning_rate: {kind: linear, start: 2.5e-4, end: 0, steps: 10_000_000}
      model.clip_range: {kind: linear, start: 0.1, end: 0, steps: 10_000_000}
      data.eval_episodes: 5
      trainer.max_steps: 700_000
      trainer.val_check_interval: 50_000
  ppo_breakout:
    base: ppo_breakout.yaml
    set:
      model.learning_rate: {kind: linear, start: 2.5e-4, end: 0, steps: 10_000_000}
      model.clip_range: {kind: linear, start: 0.1, end: 0, steps: 10_000_000}
      trainer.max_steps: 200_000
      trainer.val_check_interval: 50_000
  dqn_breakout_nature:
    base: dqn_breakout_nature.yaml
    set: {trainer.max_steps: 600_000, trainer.val_check_interval: 50_000}
  ddpg_hopper_pixels:
    base: ddpg_hopper_pixels.yaml
    set: {model.batch_size: 64, trainer.max_steps: 26_000, trainer.val_check_interval: 2_000}
  flashsac_gpu:
    base: flashsac_gpu.yaml
    set:
      model.learning_rate: {kind: cosine, start: 3e-4, end: 1.5e-4, steps: 1_000_000}
      model.gradient_steps: -1
      data: {env: Hopper-v5, num_envs: 4}
      trainer.max_steps: 14_000
      trainer.val_check_interval: 500
