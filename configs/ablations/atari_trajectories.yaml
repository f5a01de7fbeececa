# Table 7 of the PlayVirtual talk, on Atari-100k: the number of virtual trajectories M.
tasks: [atari]
seeds: [1, 2, 3, 4, 5]
steps: 100_000
paper_scale: true

methods: [playvirtual]
grid:
  model.trajectories_per_action: [0, 1, 2, 3]
