# FlashSAC's CPU size on five MuJoCo tasks. A run takes a quarter to half an hour of one core.
seeds: [0, 1, 2]
set: {trainer.threads: 1}
base:
  - flashsac_hopper.yaml
  - flashsac_halfcheetah.yaml
  - flashsac_walker2d.yaml
  - flashsac_ant.yaml
  - flashsac_humanoid.yaml
