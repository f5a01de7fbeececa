# PlayVirtual's agent with no auxiliary loss. It keeps the augmentation and the two updates per step.
agent: modules.Rainbow
