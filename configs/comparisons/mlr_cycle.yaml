# Does the cycle loss still help on MLR? `mlr_cycle` adds it together with the prediction loss that trains its forward
# model, so `mlr_prediction`, which adds only the latter, is the control.
#
# Seeds per task that detect a gain in the mean return over the six tasks, which is 773 for MLR:
#   gain   100  58  43  25
#   seeds  2    6   10  29
# PlayVirtual gains 58 over SPR†. MLR's published standard deviations give one seed's mean σ = 29.3.
# Seeds = 2·(3.24·σ / gain)², for 80% power in a two-sided test at 5% / 3 pairs. This assumes normal errors and the same
# σ for all three. The report tests ranks, so its power is only approximately this, and lower with very few seeds.
tasks: [dmc]
seeds: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10]
steps: 100_000
paper_scale: true

variants:
  mlr: {method: mlr}
  mlr_prediction:
    method: mlr
    model.objectives.prediction: {class_path: modules.objectives.Prediction, init_args: {horizon: 6}}
  mlr_cycle: {method: mlr_cycle}
