# Table 6 of the PlayVirtual talk, on DMC-100k: the space in which the cycle loss is computed.
tasks: [dmc]
seeds: [1, 2, 3, 4, 5]
steps: 100_000
paper_scale: true

variants:
  baseline: {method: spr}
  latent: {method: playvirtual, model: {cycle_metric: latent}}
  projection: {method: playvirtual, model: {cycle_metric: projection}}
