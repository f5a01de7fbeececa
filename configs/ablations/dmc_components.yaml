# Table 3 of the PlayVirtual talk, on DMC-100k: the contribution of each component.
tasks: [dmc]
seeds: [1, 2, 3, 4, 5]
steps: 100_000
paper_scale: true

variants:
  no_prediction: {method: sac_crop}
  baseline: {method: spr}
  baseline_bdm: {method: spr, model: {backward_weight: 1.0}}
  playvirtual: {method: playvirtual}
