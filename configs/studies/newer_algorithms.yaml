# Three seeds of the presets of the newer algorithms, and of the tensor task.
seeds: [0, 1, 2]
set: {trainer.threads: 1}
base:
  - tqc_pendulum.yaml
  - crossq_pendulum.yaml
  - pqn_cartpole.yaml
  - qrdqn_cartpole.yaml
  - ppo_quadrotor.yaml
  - sac_quadrotor.yaml
