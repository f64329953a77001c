# Three seeds of the presets for small tasks that algorithms.yaml leaves out.
seeds: [0, 1, 2]
set: {trainer.threads: 1}
base:
  - sac_mountaincar.yaml
  - ppo_quadrotor.yaml
  - sac_quadrotor.yaml
  - pqn_cartpole.yaml
  - qrdqn_cartpole.yaml
  - tqc_pendulum.yaml
  - crossq_pendulum.yaml
  - sac_cartpole.yaml
