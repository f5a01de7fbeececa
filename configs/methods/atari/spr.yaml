# As published by Schwarzer et al., arXiv 2007.05929.
agent: modules.SPRRainbow
model: {horizon: 5, sigma: 0.5}
