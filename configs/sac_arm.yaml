# SAC with hindsight replay teaches the example arm to reach, from a sparse reward. Only the critic
# sees the load, the damping and the motors' strength, which vary more as the run goes on.
model:
  class_path: SAC
  init_args:
    net_arch: [128, 128]
    learning_rate: {kind: linear, start: 2e-3, end: 2e-4}
    gamma: 0.95
    tau: 0.02
    batch_size: 128
    ent_coef: auto_0.1
    gradient_steps: 2
    hindsight: {strategy: future, goals: 4}
data:
  env: lightning_rl:Arm
  num_envs: 4
  normalize_obs: true
  critic_only: [dynamics]
  curriculum:
    randomization: {kind: linear, start: 0, end: 1, steps: 10_000}
  log_info: [distance]
  eval_episodes: 50
  eval_scenarios:
    heavy: {load: 0.45}
  normalize_reward: false
trainer:
  max_steps: 20_000
  val_check_interval: 2_000
  monitor: eval/success_rate
