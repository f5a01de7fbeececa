# Lee et al., arXiv 1907.00953. The warm-up and the action repeats are those of the authors' score files.
agent: modules.SLAC
env: {image_size: 64, frame_stack: 1}
protocol:
  env.image_size: [64]
  env.frame_stack: [1]
tasks:
  "*": {data.warmup: 10_000}
  finger-spin: {env.action_repeat: 1}
  cartpole-swingup: {env.action_repeat: 4}
smoke:
  model:
    batch_size: 4
    model_batch_size: 2
    sequence_length: 3
    pretraining_updates: 8
    filters: 2
    feature_dim: 16
    z1_dim: 4
    z2_dim: 16
    model_hidden_dim: 32
