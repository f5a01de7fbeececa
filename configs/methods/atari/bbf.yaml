# Bigger, Better, Faster (Schwarzer et al., arXiv 2305.19452) at replay ratio 2, as the authors' code runs it.
agent: modules.SPRRainbow
model:
  encoder: {class_path: modules.networks.ImpalaEncoder}
  architecture: {initializer: xavier, dynamics_batch_norm: false, projection: advantage, rescale_epsilon: 1.0e-5}
  hidden_dim: 2048
  dueling: shared
  gradient_scale: 1.0
  horizon: 5
  sigma: 0.0
  epsilon_steps: 2001
  symmetric_shift: false
  one_next_view: true
  priorities: {source: none}
  weight_decay: 0.1
  max_gradient_norm: null
  return_steps: 3
  discount: 0.997
  annealing: {initial_return_steps: 10, initial_discount: 0.97, update_count: 10_000}
  bootstrap_offset: -1
  resets: {period: 20_000, last_step: 60_000, shrink_factor: 0.5}
  target_tau: 0.005
  single_target: true
  target_acts: true
smoke:
  model:
    encoder: {class_path: modules.networks.ImpalaEncoder, init_args: {filters: [4, 4, 4], block_count: 1}}
    filters: [32, 64, 64]  # the default, since the family's smoke value does not apply to `encoder`
    annealing: {update_count: 10}
    resets: {period: 70}
