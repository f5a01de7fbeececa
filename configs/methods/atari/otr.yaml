# Overtrained Rainbow (Kielak, arXiv 2003.10181), with the settings of Dopamine.
agent: modules.Rainbow
data: {warmup: 20_000}
model:
  rescale: false
  hidden_dim: 512
  dueling: none
  double: false
  gradient_scale: 1.0
  sigma: 0.0
  epsilon: 0.01
  epsilon_steps: 50_000
  return_steps: 3
  updates_per_step: 8
  target_period: 4000  # 500 steps
  learning_rate: 6.25e-5
  max_gradient_norm: null
  shift: 0
  intensity: 0.0
  priorities: {source: loss, new: highest, beta: 0.5, beta_steps: null}
