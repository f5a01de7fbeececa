# Ho and Ermon, arXiv 1606.03476, with the settings and the budget of `cat`, whose control it is.
agent: modules.GAIL
data: {capacity: 16_384}
tasks:
  "*": {steps: 344_000_000, data.warmup: 0, evaluation.every: 2_000_000, logging.every: 100_000}
  inverted-pendulum: {model.initial_std: 0.3333}  # 1 in its native range of ±3
smoke:
  data: {demonstrations: random, demonstrations_sha256: null, env_count: 2, warmup: 0}
  model: {rollout_steps: 6, policy_updates: 2, hidden_dim: 16, batch_size: 3, value_epochs: 2}
