# States with continuous actions: BMPO's and MBPO's tasks, and DeepMind Control without pixels.
# A method's preset overrides `defaults`, and `tasks` overrides both.
spaces: states and continuous actions
defaults:
  method: bmpo
  steps: 100_000
  data: {warmup: 5000, capacity: 1_000_000}
  evaluation: {episodes: 10, every: 1000}

# The sizes for configs/smoke.yaml. A method's `smoke` section overrides them.
smoke:
  steps: 120
  data: {warmup: 80}

# BMPO's six tasks, which `--tasks mujoco` selects.
tasks:
  pendulum: {steps: 4000, data.warmup: 200, evaluation.every: 200, logging.every: 200}
  hopper:
  hopper-nt:
  walker2d: {steps: 200_000}
  walker2d-nt: {steps: 200_000}
  ant: {steps: 300_000}

# Like `tasks`, but outside that benchmark. These are MBPO's: inverted-pendulum's values are from JannerM/mbpo, and the
# other two budgets are from facebookresearch/mbrl-lib's configs for MBPO.
other_tasks:
  halfcheetah: {steps: 400_000}
  humanoid: {steps: 300_000}
  inverted-pendulum: {steps: 20_000, data.warmup: 500, evaluation.every: 250, logging.every: 250}
