# Plain SAC from pixels: no auxiliary loss, and no augmentation, as image_size equals crop_size. Its encoder has
# the usual 32 filters, half of PlayVirtual's.
agent: modules.PixelSAC
env: {image_size: 84}
model: {filters: 32}
