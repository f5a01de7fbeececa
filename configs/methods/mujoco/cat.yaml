# Antotsiou et al., arXiv 2103.13887. The budget is about 3,000 iterations of each stage: of three rollouts
# in stage 1, and of four in stage 2.
extends: gail
agent: modules.CAT
tasks:
  inverted-pendulum: {model.action_penalty: 0.9}  # 0.1 in its native range of ±3
smoke:
  data: {success_margin: 100.0, evaluation_sequences: 2}
  model: {correction_iterations: 2}
