# Kostrikov et al., arXiv 2004.13649.
agent: modules.PixelSAC
env: {image_size: 84}
model:
  filters: 32
  augmentation: shift
  views: 2
  delta_init: false
  latent_tanh: true
  exact_log_density: true
  temperature_learning_rate: 1.0e-3
  temperature_momentum: 0.9
  encoder_tau: 0.01
tasks:
  cheetah-run: {model.learning_rate: 1.0e-3}  # as on every other task
