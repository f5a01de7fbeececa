# SAC and MBPO on the environment in tightrope.py. The best possible score is 100.
tasks: ["examples.tightrope:Tightrope-v0"]  # the module that registers it, then its id
methods: [sac, mbpo]
steps: 1000
env: {termination_rule: examples.tightrope.has_fallen}
data: {warmup: 200}
evaluation: {every: 200}
model: {hidden_dim: 64, learning_rate: 1.0e-3}

only:
  mbpo:
    model: {updates_per_step: 5, epoch_length: 200, refit_period: 200, rollouts: 5000}
    model.ensemble: {hidden_dim: 32, batch_size: 32}
