# Three seeds of the presets with a memory. One of them needs `pip install popgym`.
seeds: [0, 1, 2]
set: {trainer.threads: 1}
base:
  - sac_memory_pendulum.yaml
  - sac_memory_cartpole.yaml
  - ppo_memory_popgym.yaml
  - sac_memory_hopper.yaml
