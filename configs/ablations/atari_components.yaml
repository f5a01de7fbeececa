# Table 3 of the PlayVirtual talk, on Atari-100k: the contribution of each component.
tasks: [atari]
seeds: [1, 2, 3, 4, 5]
steps: 100_000
paper_scale: true

variants:
  no_prediction: {method: rainbow}
  baseline: {method: spr, model: {horizon: 9, sigma: 0.1}}  # PlayVirtual's K and σ₀, not SPR's
  baseline_bdm: {method: spr, model: {horizon: 9, sigma: 0.1, backward_weight: 1.0}}
  playvirtual: {method: playvirtual}
