# States with discrete actions, as in Gymnasium's classic control. The settings are ours.
# A method's preset overrides `defaults`, and `tasks` overrides both.
spaces: states and discrete actions
defaults:
  method: rainbow
  steps: 100_000
  data: {warmup: 1000, capacity: 100_000}
  evaluation: {episodes: 10, every: 2000}

# The sizes for configs/smoke.yaml. A method's `smoke` section overrides them.
smoke:
  steps: 80
  data: {warmup: 60}
  model: {batch_size: 4, hidden_dim: 32, filters: [16]}

tasks:
  CartPole-v1: {steps: 20_000}
  Acrobot-v1: {steps: 50_000}
