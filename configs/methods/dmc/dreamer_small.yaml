# Dreamer for one CPU core: small frames without shadows, narrow networks and higher learning rates.
extends: dreamer
env: {image_size: 32, shadows: false}
evaluation: {every: 20_000}
model:
  batch_size: 16
  sequence_length: 20
  filters: 16
  stochastic_dim: 16
  deterministic_dim: 128
  dynamics_dim: 128
  hidden_dim: 128
  horizon: 10
  actor_layers: 2
  value_layers: 2
  reward_weight: 10.0
  learning_rate: 1.0e-3
  actor_learning_rate: 1.5e-4
  value_learning_rate: 2.0e-4
tasks:
  "*": {env.action_repeat: 4}
  cheetah-run: {model.learning_rate: 1.0e-3}
