# Both halves of Table 2 of the PlayVirtual talk, plus RAD, plain SAC and MLR. The report adds the published columns.
# PlaNet, Dreamer and SLAC have their own protocols. With --steps 100_000 it runs the first half only.
methods: [planet, dreamer, slac, sac, sac_ae, curl, rad, drq, spr, playvirtual, mlr]
tasks: [dmc]
seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
steps: 500_000
paper_scale: true
