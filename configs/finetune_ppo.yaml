# For PPO that starts from a good policy: small steps, little noise, and a long horizon, without which
# a hopper trades its balance for speed. Give it as a second --config.
model:
  class_path: PPO
  init_args:
    critic_warmup: 20_000
    log_std_init: -2.5
    learning_rate: 2e-6
    critic_learning_rate: 3e-4
    gamma: 0.998
