# Srinivas et al., arXiv 2004.04136: DER with a contrastive loss.
extends: der
model:
  encoder_tau: 0.001
  objectives:
    contrastive: {class_path: modules.objectives.MapContrastive}
tasks:
  boxing: &low_weight {model.objectives.contrastive.init_args.weight: 0.01}
  freeway: *low_weight
  pong: *low_weight
  private_eye: *low_weight
