# A small PlayVirtual that learns finger-spin from pixels in minutes on a laptop's CPU. A random policy scores
# under 10. The images, networks and batches are far smaller than the paper's, and so is the score.
# It applies to the methods of PlayVirtual's learner. Dreamer's counterpart is the preset dreamer_small.
methods: [playvirtual]
tasks: [finger-spin]
seeds: [1]
steps: 60_000
env: {action_repeat: 4, image_size: 40, shadows: false}
data: {warmup: 1000}
evaluation: {episodes: 5, every: 10_000}
cycle_warmup: {steps: 10_000}
model:
  crop_size: 36
  filters: 32
  strides: [2, 2, 1]
  hidden_dim: 256
  dynamics_dim: 128
  batch_size: 64
  # A short run needs value estimates that converge quickly, and a low-entropy policy.
  discount: 0.9
  actor_period: 1
  critic_tau: 0.02
  temperature: 0.03
  temperature_learning_rate: 1.0e-3

only:
  playvirtual: {model: {window_batch_size: 16, horizon: 3, virtual_trajectories: 4, shared_cycle_target: true}}
  spr: {model: {window_batch_size: 16, horizon: 3}}
  mlr: &masked {model: {window_batch_size: 16, horizon: 8, mask_block_length: 4, patch_size: 4}}
  mlr_cycle: *masked
  sac: &uncropped {env: {image_size: 36}}
  drq: *uncropped
  sac_ae: *uncropped
  enc_dec_inv: *uncropped
  rad_translate: *uncropped
