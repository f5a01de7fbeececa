# BBF with PlayVirtual's cycle loss. The combination and its settings are ours.
extends: bbf
agent: modules.PlayVirtualRainbow
model: {virtual_trajectories: 2, shared_cycle_target: true}
