# Table 4 of the PlayVirtual talk, on DMC-100k: the horizon K. At 0 there is no auxiliary loss.
tasks: [dmc]
seeds: [1, 2, 3, 4, 5]
steps: 100_000
paper_scale: true

methods: [spr, playvirtual]
grid:
  model.horizon: [0, 3, 6, 9, 12]
