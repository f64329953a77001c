# Five algorithms on three tasks, each with its preset: 45 runs, and many hours on a CPU.
seeds: [0, 1, 2]
variants:
  A2C:
    base: [a2c_pendulum.yaml, a2c_hopper.yaml, a2c_halfcheetah.yaml]
  PPO:
    base: [ppo_pendulum.yaml, ppo_hopper.yaml, ppo_halfcheetah.yaml]
  DDPG:
    base: [ddpg_pendulum.yaml, ddpg_hopper.yaml, ddpg_halfcheetah.yaml]
  TD3:
    base: [td3_pendulum.yaml, td3_hopper.yaml, td3_halfcheetah.yaml]
  SAC:
    base: [sac_pendulum.yaml, sac_hopper.yaml, sac_halfcheetah.yaml]
