# SAC on MuJoCo's Hopper, with Tianshou's settings. The fixed temperature keeps the policy trying faster
# gaits, so some evaluations fall early: use best.ckpt. sac_hopper_small.yaml is far cheaper to train.
model:
  class_path: SAC
  init_args:
    learning_rate: 1e-3
    gamma: 0.99
    ent_coef: 0.2
    net_arch: [256, 256]
    buffer_size: 1_000_000
    batch_size: 256
    learning_starts: 10_000
    gradient_steps: 4
    tau: 0.005
data:
  env: Hopper-v5
  num_envs: 4
  eval_episodes: 10
trainer:
  max_steps: 1_000_000
  val_check_interval: 10_000
