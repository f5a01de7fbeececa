# Palenicek et al., arXiv 2509.25174. The class's defaults are their settings, for all tasks.
agent: modules.XQC
smoke:
  model: {batch_size: 32, actor_dim: 16, critic_dim: 32}
