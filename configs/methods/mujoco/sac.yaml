# The SAC learner of MBPO and BMPO, without a model: real data only, and one update per step.
agent: modules.StateSAC
smoke:
  model: {batch_size: 32, hidden_dim: 32}
