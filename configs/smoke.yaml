# Reduces any method on any task to a few seconds with some real updates. The task's protocol is unchanged.
# To test another suite this way, pass it first: --config configs/dmc100k.yaml --config configs/smoke.yaml
smoke: true  # applies the `smoke` sections of the family's and the method's presets
task: cartpole-swingup
seed: 1
evaluation: {episodes: 1, every: null}
logging: {every: 40}
