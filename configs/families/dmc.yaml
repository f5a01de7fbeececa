# DeepMind Control. A method's preset overrides `defaults`, and `tasks` overrides both.
spaces: pixels and continuous actions
defaults:
  method: playvirtual
  steps: 100_000
  data: {warmup: 4000, capacity: 100_000}
  evaluation: {episodes: 10, every: 5000}

# The sizes for configs/smoke.yaml. A method's `smoke` section overrides them.
smoke:
  steps: 240
  data: {warmup: 160}
  model: {batch_size: 8, filters: 8, strides: [2, 2, 2], hidden_dim: 32, dynamics_dim: 32}

# A report shows published scores only for runs that have one of these values, and their task's action repeat.
# A method's preset may override them.
protocol:
  env.action_repeat: [4]
  env.image_size: [84, 100, 108]
  env.frame_stack: [3]
  env.camera: [0]
  env.shadows: [true]
  evaluation.episodes: [10]

# The warm-up is 1,000 agent steps on every task.
tasks:
  finger-spin: {env.action_repeat: 2, data.warmup: 2000}
  cartpole-swingup: {env.action_repeat: 8, data.warmup: 8000}
  reacher-easy: {env.action_repeat: 4, data.warmup: 4000}
  cheetah-run: {env.action_repeat: 4, data.warmup: 4000, model.learning_rate: 2.0e-4}
  walker-walk: {env.action_repeat: 2, data.warmup: 2000}
  ball_in_cup-catch: {env.action_repeat: 4, data.warmup: 4000}
