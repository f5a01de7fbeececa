# DMC-500k, as in Table 2 of the PlayVirtual paper.
methods: [playvirtual]
tasks: [finger-spin, cartpole-swingup, reacher-easy, cheetah-run, walker-walk, ball_in_cup-catch]
seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
steps: 500_000
paper_scale: true
