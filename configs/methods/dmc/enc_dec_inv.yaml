# EncDecInv-Cat, from the discussion of the PlayVirtual talk. Experimental: the settings are ours, after SAC+AE's.
agent: modules.PixelSAC
env: {image_size: 84}
model:
  filters: 32
  latent_tanh: true
  batch_size: 128
  window_batch_size: null
  auxiliary_rates: [1.0, 1.0]
  objectives:
    enc_dec_inv: {class_path: modules.objectives.EncDecInv}
