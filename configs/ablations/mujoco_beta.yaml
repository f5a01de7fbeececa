# BMPO's inverse temperature β for sampling start states by value. The metric 'beta' is β after clipping.
tasks: [hopper-nt]
seeds: [1, 2, 3, 4, 5]
paper_scale: true

methods: [bmpo]
grid:
  model.beta: [0, 0.001, 0.003, 0.01, 0.03, 0.1]
