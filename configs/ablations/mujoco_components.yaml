# The contribution of each component of BMPO, with controls for the amount of model data and of updates.
tasks: [hopper-nt]
seeds: [1, 2, 3, 4, 5]
paper_scale: true

variants:
  bmpo: {method: bmpo}
  no_backward: {method: bmpo, model: {backward_scale: 0}}
  no_forward: {method: bmpo, model: {forward_scale: 0}}
  no_mpc: {method: bmpo, model: {mpc_horizon: 0}}
  mbpo: {method: mbpo}
  mbpo_equal_length: {method: mbpo, model: {forward_scale: 2}}  # k1 + k2, since k1 = k2 on all tasks but Ant
  sac_20_updates: {method: sac, model: {updates_per_step: 20}}
