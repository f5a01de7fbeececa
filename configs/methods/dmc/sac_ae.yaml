# Yarats et al., arXiv 1910.01741.
agent: modules.PixelSAC
env: {image_size: 84}
data: {capacity: 1_000_000}
model:
  filters: 32
  latent_tanh: true
  batch_size: 128
  first_updates: 1000
  window_batch_size: null
  auxiliary_rates: [1.0, 1.0]
  objectives:
    reconstruction: {class_path: modules.objectives.Reconstruction}
tasks:
  cheetah-run: {model.learning_rate: 1.0e-3}  # as on every other task
smoke:
  model: {first_updates: 4}
