# Kostrikov et al., arXiv 2004.13649, with the settings of Dopamine.
agent: modules.Rainbow
data: {warmup: 1600}
model:
  rescale: false
  hidden_dim: 512
  dueling: shared
  gradient_scale: 1.0
  atoms: 1
  sigma: 0.0
  epsilon: 0.1
  epsilon_steps: 5000
  evaluation_epsilon: 0.05
  updates_per_step: 1
  max_gradient_norm: null
  one_next_view: true
  priorities: {source: none}
