"""The replay buffer, and the samplers and minibatches that read it."""
