# Kuhn poker by self-play. Good play is random, so evaluation samples too, and entropy is high.
# A rating cannot tell how exploitable a policy is, so only the last is evaluated.
# Needs the extra [games].
model:
  class_path: PPO
  init_args:
    learning_rate: {kind: linear, start: 2e-3, end: 0}
    ent_coef: {start: 0.3, end: 0.05}
    normalize_advantage: false
    clip_range: 0.1
    gamma: 1
    net_arch: [64]
    n_steps: 32
    batch_size: 512
    n_epochs: 2
data:
  env: lightning_rl.envs.examples.kuhn_poker:KuhnPoker
  num_envs: 32
  self_play: {latest: 1}
  agent_ids: false
  eval_episodes: 64
  eval_deterministic: false
trainer:
  max_steps: 200_000
  val_check_interval: 200_000
