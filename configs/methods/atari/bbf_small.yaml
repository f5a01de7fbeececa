# BBF for one CPU core: an eighth of the width, one update per step, and shorter cycles. The settings are ours.
extends: bbf
model:
  encoder: {init_args: {filters: [8, 16, 16], block_count: 1}}
  hidden_dim: 256
  horizon: 2
  batch_size: 16
  updates_per_step: 1
  learning_rate: 5.0e-4
  target_tau: 0.01  # the same lag in agent steps
  annealing: {update_count: 3000}
  resets: {period: 11_000, last_step: 88_000}
  compile: false  # the encoder takes nearly all of the time, and is not compiled on a CPU
tasks:
  road_runner: {steps: 22_000, evaluation: {episodes: 10, every: 11_000}}
