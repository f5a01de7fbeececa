# SPR†, the baseline of Yu et al.: PlayVirtual without the cycle loss.
agent: modules.SPRSAC
smoke:
  model: {window_batch_size: 4}
