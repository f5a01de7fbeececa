# Hafner et al., arXiv 1912.01603. The warm-up is five episodes, and no frame is overwritten before 1,000,000.
agent: modules.Dreamer
env: {image_size: 64, frame_stack: 1}
data: {capacity: 1_000_000}
evaluation: {every: 10_000}
protocol:
  env.image_size: [64]
  env.frame_stack: [1]
tasks:
  "*": {env.action_repeat: 2, data.warmup: 5000}
  cheetah-run: {model.learning_rate: 6.0e-4}  # as on every other task
smoke:
  model: {batch_size: 4, sequence_length: 6, phase_period: 40, updates_per_phase: 2, filters: 2}
  model.stochastic_dim: 4
  model.deterministic_dim: 16
  model.horizon: 3
