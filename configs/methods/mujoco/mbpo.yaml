# Janner et al., arXiv 1906.08253. They give no settings for Pendulum or the NT tasks, which take BMPO's.
# A schedule [e0, e1, y0, y1] goes from y0 at epoch e0 to y1 at epoch e1.
agent: modules.MBPO
tasks:
  pendulum: {model: {epoch_length: 200, refit_period: 200, rollouts: 80_000, forward_length: [1, 5, 1, 5]}}
  hopper: {model: {forward_length: [20, 150, 1, 15], target_entropy: -1}}
  hopper-nt: {model: {forward_length: [20, 150, 1, 15], target_entropy: -1}}
  walker2d: {model: {target_entropy: -3}}
  walker2d-nt: {model: {target_entropy: -3}}
  ant: {model: {forward_length: [20, 100, 1, 25], target_entropy: -4}}
  # The next three are from examples/config in JannerM/mbpo.
  halfcheetah: {model: {updates_per_step: 40, target_entropy: -3}}
  # There the model buffer holds five epochs of 1,000 steps, and the schedule is [20, 300, 1, 25]. Our buffer holds
  # one epoch, so an epoch is five of theirs.
  humanoid:
    model: {epoch_length: 5000, refit_period: 1000, forward_length: [4, 60, 1, 25], target_entropy: -2}
    model.ensemble.hidden_dim: 400
  inverted-pendulum: {model: {epoch_length: 250, updates_per_step: 10, target_entropy: -0.05}}
smoke:
  model: {batch_size: 32, hidden_dim: 32, updates_per_step: 2, epoch_length: 20, refit_period: 20, rollouts: 200}
  model.ensemble: {hidden_dim: 16, max_passes: 7}
