# Chua et al., arXiv 1805.12114, with their HalfCheetah settings: random actions for one episode length,
# and then a model fit at that interval.
agent: modules.PETS
data: {warmup: 1000}
tasks:
  pendulum: {model: {refit_period: 200}}
  inverted-pendulum: {model: {refit_period: 250}}  # ours: MBPO's period
smoke:
  model: {refit_period: 20, particles: 5, ensemble.hidden_dim: 16}
  model.planner: {horizon: 4, population: 20, elites: 5, iterations: 2}
