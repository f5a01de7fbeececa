# BMPO and its baselines on Pendulum, which a CPU can run: about half an hour of one core for BMPO's run.
methods: [bmpo, mbpo, sac, slbo, pets]
tasks: [pendulum]
seeds: [1, 2, 3]

only:
  # The published planner, 500 plans of 30 steps with 20 particles, costs a hundred times as much.
  pets:
    model: {particles: 5, planner: {population: 40, elites: 8, horizon: 15}}
    evaluation: {episodes: 5, every: 2000}
