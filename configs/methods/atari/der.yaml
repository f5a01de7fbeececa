# Data-efficient Rainbow (van Hasselt et al., arXiv 1906.05243), with the settings of Kaixhin/Rainbow.
agent: modules.Rainbow
data: {warmup: 1600}
model:
  filters: [32, 64]
  kernels: [5, 5]
  strides: [5, 5]
  rescale: false
  gradient_scale: 1.0
  return_steps: 20
  updates_per_step: 1
  target_period: 2000
  shift: 0
  intensity: 0.0
  priorities: {source: loss, new: highest, stratified: true, beta_steps: 98_400}
