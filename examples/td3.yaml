# The preset of the learner in td3.py. The file's name is the method's.
agent: examples.td3.TD3
family: mujoco
tasks:
  pendulum: {steps: 10_000, model.learning_rate: 1.0e-3}
smoke:
  model: {batch_size: 16, hidden_dim: 16}
