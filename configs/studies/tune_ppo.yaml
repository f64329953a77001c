# For `tune`: a small search over PPO's settings on CartPole.
base: ppo_cartpole.yaml
seeds: [10]
set:
  trainer.max_steps: 30_000
  trainer.val_check_interval: 5_000
trials: 20
search:
  model.learning_rate: {low: 1e-5, high: 1e-2, log: true}
  model.n_epochs: [5, 10]
