# One seed of the presets that `algorithms.yaml` leaves out or cuts short. The Atari runs and the small SAC
# take up to an hour each, and `sac_hopper` a little over two.
seeds: [0]
variants:
  A2C: {base: [a2c_cartpole.yaml]}
  PPO: {base: [ppo_cartpole.yaml]}
  RecurrentPPO: {base: [recurrent_ppo_cartpole.yaml, recurrent_ppo_hopper.yaml]}
  DDPG: {base: [ddpg_pendulum_pixels.yaml]}
  DQN: {base: [dqn_cartpole.yaml, dqn_pong.yaml, dqn_breakout.yaml]}
  PQN: {base: [pqn_pong.yaml]}
  Rainbow: {base: [rainbow_pong.yaml]}
  SAC-small: {base: [sac_hopper_small.yaml]}
  SAC: {base: [sac_hopper.yaml], set: {trainer.max_steps: 800_000}}
