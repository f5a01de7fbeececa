# Table 6 of the PlayVirtual talk, on Atari-100k: the space in which the cycle loss is computed.
tasks: [atari]
seeds: [1, 2, 3, 4, 5]
steps: 100_000
paper_scale: true

variants:
  baseline: {method: spr, model: {horizon: 9, sigma: 0.1}}  # PlayVirtual's K and σ₀, not SPR's
  latent: {method: playvirtual, model: {cycle_metric: latent}}
  projection: {method: playvirtual, model: {cycle_metric: projection}}
