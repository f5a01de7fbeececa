# MLR with PlayVirtual's cycle loss. Experimental: the combination is ours. The prediction loss is the forward
# model's only training on real data.
extends: mlr
model:
  objectives:
    prediction: {class_path: modules.objectives.Prediction, init_args: {horizon: 6}}
    cycle:
      class_path: modules.objectives.Cycle
      init_args: {horizon: 6, virtual_trajectories: 10, shared_target: true}
