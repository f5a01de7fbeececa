# DrQ(ε), of Agarwal et al., arXiv 2108.13264: DrQ with the usual ε.
extends: drq
model: {epsilon: 0.01, evaluation_epsilon: 0.001}
