# BMPO's backward policy, by maximum likelihood and as a conditional GAN.
tasks: [hopper-nt]
seeds: [1, 2, 3, 4, 5]
paper_scale: true

methods: [bmpo]
variants:
  likelihood: {model: {backward_loss: likelihood}}
  gan: {model: {backward_loss: gan, backward_std: null}}  # the generator's own σ
