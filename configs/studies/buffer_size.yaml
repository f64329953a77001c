# How much replay does SAC need on Pendulum?
base: sac_pendulum.yaml
seeds: [0, 1, 2]
set:
  trainer.max_steps: 15_000
  trainer.val_check_interval: 1_000
  model.net_arch: [64, 64]
grid:
  model.buffer_size: [200, 2_000, 20_000]
