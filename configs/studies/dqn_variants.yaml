# One change at a time to DQN on CartPole.
base: dqn_cartpole.yaml
seeds: [0, 1, 2]
variants:
  Baseline: {}
  Squared loss:
    set: {model.value_loss: mse}
  RMSprop:
    set: {model.optimizer: RMSprop}
  Exponential epsilon:
    set: {model.exploration.kind: exponential}
  Double:
    set: {model.double: true}
  Dueling:
    set: {model.dueling: true}
  Prioritized:
    set: {model.prioritized: true}
