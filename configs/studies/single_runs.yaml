# One seed of the presets that `algorithms.yaml` leaves out or cuts short. From `sac_hopper_small` on,
# each takes a quarter to half an hour, and `sac_hopper` nearly three hours.
seeds: [0]
base:
  - a2c_cartpole.yaml
  - ppo_cartpole.yaml
  - dqn_cartpole.yaml
  - recurrent_ppo_cartpole.yaml
  - recurrent_ppo_hopper.yaml
  - ddpg_pendulum_pixels.yaml
  - sac_hopper_small.yaml
  - dqn_pong.yaml
  - dqn_breakout.yaml
  - pqn_pong.yaml
  - rainbow_pong.yaml
  - sac_hopper.yaml
