# DHMBPO for a CPU: half the width, smaller model minibatches and shorter refits.
extends: dhmbpo
model:
  hidden_dim: 128
  ensemble: {hidden_dim: 128, batch_size: 256, improvement_timeout: 60, max_iterations: 300}
tasks:
  hopper: {steps: 30_000}
smoke:
  model: {hidden_dim: 8, ensemble.hidden_dim: 8}
