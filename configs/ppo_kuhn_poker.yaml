# Kuhn poker by self-play. Good play is random, so evaluation samples too, and entropy is high.
# A rating cannot tell how exploitable a policy is, so only the last is evaluated.
# Needs the extra [games].
model:
  class_path: PPO
  init_args:
    learning_rate: {kind: linear, start: 1e-2, end: 0}
    ent_coef: {start: 0.25, end: 0.08}
    normalize_advantage: false
    activation: ReLU
    gae_lambda: 0.8
    gamma: 1
    net_arch: [64]
    n_steps: 32
    batch_size: 256
    n_epochs: 2
data:
  env: lightning_rl.envs.examples.kuhn_poker:KuhnPoker
  num_envs: 32
  self_play: {latest: 1}
  agent_ids: false
  eval_episodes: 64
  eval_deterministic: false
  normalize_reward: false
trainer:
  max_steps: 400_000
  val_check_interval: 400_000
