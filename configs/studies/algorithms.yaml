# Five algorithms on three tasks, each with its preset: 45 runs, and about four hours on one core.
# Most off-policy runs stop early, because each of their steps costs ten times as much or more.
seeds: [0, 1, 2]
set: {trainer.threads: 1}
variants:
  A2C:
    base: [a2c_pendulum.yaml, a2c_hopper.yaml, a2c_halfcheetah.yaml]
  PPO:
    base: [ppo_pendulum.yaml, ppo_hopper.yaml, ppo_halfcheetah.yaml]
  DDPG:
    - {base: ddpg_pendulum.yaml}
    - {base: ddpg_hopper.yaml, set: {trainer.max_steps: 300_000}}
    - {base: ddpg_halfcheetah.yaml, set: {trainer.max_steps: 100_000}}
  TD3:
    - {base: td3_pendulum.yaml}
    - {base: td3_hopper.yaml, set: {trainer.max_steps: 300_000}}
    - {base: td3_halfcheetah.yaml, set: {trainer.max_steps: 100_000}}
  SAC:
    - {base: sac_pendulum.yaml}
    - {base: sac_hopper.yaml}
    - {base: sac_halfcheetah.yaml, set: {trainer.max_steps: 100_000}}
