# Table 5 of the PlayVirtual talk, on Atari-100k: ND stops the cycle loss's gradient to the forward model.
tasks: [atari]
seeds: [1, 2, 3, 4, 5]
steps: 100_000
paper_scale: true

variants:
  baseline: {method: spr, model: {horizon: 9, sigma: 0.1}}  # PlayVirtual's K and σ₀, not SPR's
  playvirtual_nd: {method: playvirtual, model: {cycle_trains_forward_model: false}}
  playvirtual: {method: playvirtual}
