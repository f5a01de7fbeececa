# BMPO's backward length k1, at 0, ½, 1 and 2 times k2.
tasks: [hopper-nt]
seeds: [1, 2, 3, 4, 5]
paper_scale: true

methods: [bmpo]
grid:
  model.backward_scale: [0, 0.5, 1, 2]
