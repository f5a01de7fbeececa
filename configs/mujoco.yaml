# BMPO's six tasks. Each has its own budget, in families/mujoco.yaml.
methods: [bmpo]
tasks: [pendulum, hopper, hopper-nt, walker2d, walker2d-nt, ant]
seeds: [1, 2, 3, 4, 5]
paper_scale: true
