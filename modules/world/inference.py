"""Evaluates SAC's networks without gradients, on the large batches of rollouts and planners."""

import torch
from torch import Tensor

from modules.acceleration.cpu_backend import apply_in_chunks
from modules.networks.heads.actor_critic import GaussianPolicy, TwinCritic
from modules.world.gaussian import sample_normal_like


@torch.no_grad()
def select_actions(
    actor: GaussianPolicy, states: Tensor, rng: torch.Generator | None = None, sample_count: int = 1
) -> Tensor:
    """Sample ``sample_count`` actions from π(· | s) for each of ``states``, [N, O].

    The result is [sample_count·N, A]. If ``rng`` is None, the actions are tanh(μ).
    """
    mean, log_std = actor.compute_mean_and_log_std(apply_in_chunks(actor.mlp, states).repeat(sample_count, 1))
    return (mean if rng is None else mean + log_std.exp() * sample_normal_like(mean, rng)).tanh()


@torch.no_grad()
def estimate_values(
    actor: GaussianPolicy, critic: TwinCritic, states: Tensor, rng: torch.Generator
) -> Tensor:
    """Return V(s) for ``states``, [N]: the mean of Q1 and Q2 at one sampled action, with no entropy term."""

    def estimate_chunk(chunk: Tensor) -> Tensor:
        return critic(chunk, select_actions(actor, chunk, rng)).mean(0)[:, None]

    return apply_in_chunks(estimate_chunk, states).squeeze(-1)
