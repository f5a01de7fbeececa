# Laskin et al., arXiv 2004.14990, with random crops.
agent: modules.PixelSAC
model: {filters: 32, augmentation: full_crop}
