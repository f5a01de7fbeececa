# Rainbow with an MLP encoder and a target network, on unclipped rewards. The settings are ours.
agent: modules.Rainbow
model:
  filters: [128]
  hidden_dim: 128
  rescale: false
  gradient_scale: 1.0
  batch_size: 64
  updates_per_step: 1
  learning_rate: 5.0e-4
  return_steps: 5
  target_period: 100
  sigma: 0.5
  epsilon: 0.01
  epsilon_steps: 4000
  evaluation_epsilon: 0.0
  shift: 0
  intensity: 0.0
  priorities: {new: highest}
  # The returns of an arbitrary task may exceed any fixed support, so the default learns their mean.
  atoms: 1
  max_return: 100.0
# Rewards within ±1 keep discounted returns within ±100, so these tasks learn the distribution.
tasks:
  CartPole-v1: {model: {atoms: 101}}
  Acrobot-v1: {model: {atoms: 101}}
