# Yu et al., arXiv 2106.04152. The class defaults are the paper's settings.
agent: modules.PlayVirtualSAC
smoke:
  model: {window_batch_size: 4}
