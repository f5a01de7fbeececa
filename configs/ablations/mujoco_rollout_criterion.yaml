# Which transitions should BMPO's rollouts store? All three variants store the same number: that of rollouts of
# three steps in each direction. The sizes are far below the paper's, so that a CPU can run the suite.
tasks: [hopper]
seeds: [1, 2, 3, 4, 5]
steps: 22_000
data: {warmup: 2000}
evaluation: {episodes: 10, every: 2000}

methods: [bmpo]
model:
  hidden_dim: 128
  batch_size: 128
  updates_per_step: 10
  rollouts: 10_000
  forward_length: 3
  backward_length: 3
  mpc_candidates: 100
  mpc_horizon: 3
  ensemble: {members: 5, elites: 4, hidden_dim: 96, batch_size: 128, max_updates: 400}
variants:
  length: {model: {rollout_criterion: length}}
  cycle: {model: {rollout_criterion: cycle, truncation: {match_length: true}}}
  variance: {model: {rollout_criterion: variance, truncation: {match_length: true}}}
