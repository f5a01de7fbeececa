# Table 7 of the PlayVirtual talk, on DMC-100k: the number of virtual trajectories M.
tasks: [dmc]
seeds: [1, 2, 3, 4, 5]
steps: 100_000
paper_scale: true

methods: [playvirtual]
grid:
  model.virtual_trajectories: [0, 1, 10, 20, 30]
