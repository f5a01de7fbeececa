# Kubo et al., arXiv 2512.15439. The refit period is the time limit, and the warm-up is five periods.
# data.warmup is one step less than that, so that each evaluation follows a refit and its updates.
agent: modules.DHMBPO
data: {warmup: 4999}
tasks:
  pendulum: {data.warmup: 999, model.refit_period: 200}
smoke:
  model: {batch_size: 16, hidden_dim: 16, critics: 3, training_horizon: 2, refit_period: 20}
  model.distribution: {horizon: 4, period: 10}
  model.ensemble: {members: 2, hidden_dim: 16, batch_size: 16, improvement_timeout: 1, max_iterations: 2}
