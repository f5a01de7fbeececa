# Kaiser et al., arXiv 1903.00374, with the settings of rlmb_base_stochastic_discrete in Tensor2Tensor 1.13.1.
agent: modules.SimPLe
data: {warmup: 0}
tasks:
  "*":
    env:
      frame_height: 105
      frame_width: 80
      interpolation: area
      grayscale: false
      zero_padding: false
      max_noops: 8
      noop_frames: 4
      terminal_on_life_loss: false
smoke:
  data: {warmup: 0}
  model: {batch_size: 2, horizon: 4, rollouts: 2, rollout_length: 4}
  model.video_model: {channels: 8, state_channels: 4, blocks: 2, posterior_channels: [8, 8], bits: 16}
  model.video_model.prior_dim: 8
  model.video_model.annealing_updates: 4
  model.ppo: {epochs: 1, minibatch_length: 3}
  model.schedule: {collection_steps: 36, first_model_updates: 2, model_updates: 1, simulated_iterations: 1}
