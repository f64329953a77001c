# A speaker that cannot move leads a listener that cannot see the goal. Each has its own policy.
# Needs the extra [games].
model:
  class_path: PPO
  init_args:
    learning_rate: {kind: linear, start: 2e-3, end: 0}
    gamma: 0.9
    gae_lambda: 0.8
    ent_coef: 0.01
    n_steps: 25
    batch_size: 400
    n_epochs: 5
data:
  env: mpe2.simple_speaker_listener_v4:parallel_env
  num_envs: 32
  central_critic: true
  normalize_obs: true
  normalize_reward: true
  eval_episodes: 32
trainer:
  max_steps: 160_000
  val_check_interval: 40_000
