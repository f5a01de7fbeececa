# Hafner et al., arXiv 1811.04551. The warm-up is five episodes, and no frame is overwritten before 1,000,000.
agent: modules.PlaNet
env: {image_size: 64, frame_stack: 1}
data: {capacity: 1_000_000}
evaluation: {every: 50_000}  # an evaluation plans on each of its steps
protocol:
  env.image_size: [64]
  env.frame_stack: [1]
tasks:
  "*": {data.warmup: 5000}
  cheetah-run: {model.learning_rate: 1.0e-3}  # as on every other task
smoke:
  model: {batch_size: 4, sequence_length: 6, phase_period: 40, updates_per_phase: 2, filters: 2}
  model.stochastic_dim: 4
  model.deterministic_dim: 16
  model.planner: {horizon: 3, population: 20, elites: 4, iterations: 2}
