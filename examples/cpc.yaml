# The loss in cpc.py beside PlayVirtual. Give it after a suite, whose tasks and sizes it then takes.
seeds: [1, 2, 3]
variants:
  playvirtual: {method: playvirtual}
  cpc:
    method: spr
    model:
      prediction_weight: 0  # in place of SPR's own loss
      objectives:
        cpc: {class_path: examples.cpc.CPC, init_args: {horizon: 3}}
