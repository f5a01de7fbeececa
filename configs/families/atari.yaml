# Atari. A method's preset overrides `defaults`, and `tasks` overrides both.
spaces: pixels and discrete actions
defaults:
  method: playvirtual
  steps: 100_000
  data: {warmup: 2000, capacity: 1_000_000}  # the allocation is limited to what `steps` can fill
  evaluation: {episodes: 100, every: null}

# The sizes for configs/smoke.yaml. A method's `smoke` section overrides them.
smoke:
  steps: 80
  data: {warmup: 60}
  model: {batch_size: 4, hidden_dim: 32, filters: [8, 8, 8], kernels: [8, 4, 3], strides: [4, 2, 1]}

# A report shows published scores only for runs that have one of these values, and the defaults of the other
# `env` options. A method's preset may override them.
protocol:
  env.max_steps: [27_000]
  env.frame_height: [84]
  env.frame_width: [84]
  env.interpolation: [bilinear]
  env.grayscale: [true]
  env.zero_padding: [true]
  env.max_noops: [30]
  env.noop_frames: [1]
  env.terminal_on_life_loss: [true]
  evaluation.episodes: [100]

tasks:
  alien:
  amidar:
  assault:
  asterix:
  bank_heist:
  battle_zone:
  boxing:
  breakout:
  chopper_command:
  crazy_climber:
  demon_attack:
  freeway:
  frostbite:
  gopher:
  hero:
  jamesbond:
  kangaroo:
  krull:
  kung_fu_master:
  ms_pacman:
  pong:
  private_eye:
  qbert:
  road_runner:
  seaquest:
  up_n_down:
