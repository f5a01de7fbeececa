# Lai et al., arXiv 2007.01995, with the settings that they released.
extends: mbpo
agent: modules.BMPO
tasks:
  pendulum:
    model: {backward_length: [1, 5, 1, 5], beta: [0, 10, 0.01, 0], backward_std: null, backward_window: 1000}
  hopper: {model: {backward_length: [20, 150, 1, 15], beta: [20, 30, 0.004, 0.003]}}
  hopper-nt: {model: {backward_length: [20, 150, 1, 15]}}
  walker2d: {model: {beta: [0, 100, 0.01, 0], mpc_horizon: 1}}
  walker2d-nt: {model: {mpc_horizon: 0}}
  ant: {model: {beta: 0.003, mpc_horizon: 0}}
  # Lai et al. ran none of the next three, so these settings are ours, and are not tuned: MBPO's, with one backward
  # step. The two locomotion tasks take Ant's β and no MPC, and inverted-pendulum takes Pendulum's settings.
  halfcheetah: {model: {beta: 0.003, mpc_horizon: 0}}
  humanoid: {model: {beta: 0.003, mpc_horizon: 0}}
  inverted-pendulum: {model: {beta: [0, 10, 0.01, 0], backward_std: null, backward_window: 1000}}
smoke:
  model: {mpc_candidates: 20}
