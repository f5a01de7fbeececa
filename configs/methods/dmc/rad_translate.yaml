# RAD with random translations: the central 100×100 pixels of a frame, at a random offset with zero padding.
extends: rad
env: {image_size: 108}
model: {crop_size: 108, augmentation: translate}
