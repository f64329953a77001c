# One seed of the presets that `algorithms.yaml` leaves out. The Atari runs take up to an hour each.
seeds: [0]
variants:
  A2C: {base: [a2c_cartpole.yaml]}
  PPO: {base: [ppo_cartpole.yaml]}
  RecurrentPPO: {base: [recurrent_ppo_cartpole.yaml, recurrent_ppo_hopper.yaml]}
  DDPG: {base: [ddpg_pendulum_pixels.yaml]}
  DQN: {base: [dqn_cartpole.yaml, dqn_pong.yaml, dqn_breakout.yaml]}
  PQN: {base: [pqn_pong.yaml]}
  Rainbow: {base: [rainbow_pong.yaml]}
