# Srinivas et al., arXiv 2004.04136.
agent: modules.PixelSAC
model:
  filters: 32
  window_batch_size: null
  auxiliary_rates: [2.0, 1.0]
  objectives:
    contrastive: {class_path: modules.objectives.Contrastive}
