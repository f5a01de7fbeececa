# Table 4 of the PlayVirtual talk, on Atari-100k: the horizon K. At 0 there is no auxiliary loss.
tasks: [atari]
seeds: [1, 2, 3, 4, 5]
steps: 100_000
paper_scale: true

methods: [spr, playvirtual]
model: {sigma: 0.1}  # PlayVirtual's σ₀ for both
grid:
  model.horizon: [0, 3, 6, 9, 12]
