# Luo et al., arXiv 1807.03858. A stage is one BMPO epoch, with the paper's iterations per environment step.
agent: modules.SLBO
data: {capacity: 200_000}
tasks:
  pendulum: {model: {stage_length: 200}}
  inverted-pendulum: {model: {stage_length: 250}}
smoke:
  model: {stage_length: 20, model_updates: 5, policy_updates: 2, batch_size: 16, hidden_dim: 32, samples: 64, horizon: 16}
