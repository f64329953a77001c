# What hindsight replay and a privileged critic each add on the example arm. A run takes two or three
# minutes.
base: sac_arm.yaml
seeds: [0, 1, 2]
set: {trainer.threads: 1}
variants:
  sac_arm: {}
  Without hindsight:
    set: {model.hindsight: false}
  Critic without the dynamics:
    set: {data.actor_only: [dynamics]}
