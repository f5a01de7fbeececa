# SPR† without its auxiliary loss: SAC on random crops, with the same encoder.
agent: modules.PixelSAC
