# How wide must SAC's networks be on Pendulum?
base: sac_pendulum.yaml
seeds: [0, 1, 2]
set:
  trainer.max_steps: 12_000
  trainer.val_check_interval: 1_000
grid:
  model.net_arch: [[16, 16], [64, 64], [256, 256]]
