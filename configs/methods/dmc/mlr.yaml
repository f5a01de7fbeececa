# Yu et al., "Mask-based Latent Reconstruction for Reinforcement Learning", NeurIPS 2022. The class defaults are
# the authors' settings.
agent: modules.MLR
tasks:
  cartpole-swingup: {model.mask_block_length: 4}
  reacher-easy: {model.mask_block_length: 4}
smoke:
  model: {window_batch_size: 4, horizon: 4, mask_block_length: 2, auxiliary_warmup: 5}
