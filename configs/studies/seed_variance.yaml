# How far apart do runs end that differ in nothing but their seed?
# `report --group_by seed_everything` draws each one.
base: ppo_hopper.yaml
seeds: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
set:
  trainer.max_steps: 150_000
