"""Measures of how unreliable a simulated step is, by which rollouts are truncated."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from modules.acceleration.cpu_backend import apply_in_chunks
from modules.world.simulator import Dynamics, EnsembleSimulator

UncertaintyMeasure = Literal["disagreement", "cycle", "variance"]

MeasuredDynamics = Callable[[Tensor, Tensor], tuple[Tensor, Tensor, Tensor]]
"""Like ``Dynamics``, with a third result: the uncertainty u of each row's step, [N]."""


def compute_disagreement(means: Tensor, log_variances: Tensor) -> Tensor:
    """Return MACURA's u for diagonal Gaussians, [members, N, dimensions] (Frauenknecht et al., 2024).

    It is the geometric Jensen-Shannon divergence between two members, averaged over all pairs: [N].
    """
    first, second = torch.triu_indices(len(means), len(means), 1, device=means.device)
    variances = log_variances.exp()
    variance_sums = variances[first] + variances[second]
    mean_terms = (means[first] - means[second]).square() / (4 * variance_sums)
    variance_terms = (variance_sums / 2).log() / 2 - (log_variances[first] + log_variances[second]) / 4
    return (mean_terms + variance_terms).sum(-1).mean(0)


def compute_cycle_error(
    states: Tensor, actions: Tensor, predicted_states: Tensor, inverse_dynamics: Dynamics, step_std: Tensor
) -> Tensor:
    """Return the squared distance from ``states`` to where ``inverse_dynamics`` takes ``predicted_states``.

    Each dimension is divided by ``step_std``, the standard deviation σ_Δ of s′ − s in the real data.
    """
    _, recovered_states = inverse_dynamics(predicted_states, actions)
    return ((recovered_states - states) / step_std).square().sum(-1)


@torch.no_grad()
def step_with_uncertainty(
    measure: UncertaintyMeasure,
    simulator: EnsembleSimulator,
    inverse_dynamics: Dynamics | None,
    step_std: Tensor,
    states: Tensor,
    actions: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """Step ``simulator`` from ``states`` with ``actions``. Return rewards, predicted states and ``measure``.

    Only ``cycle`` needs ``inverse_dynamics``, the model of the opposite direction. ``step_std`` is σ_Δ.
    """
    if measure == "variance":
        rewards, predicted_states, state_variances = simulator.step_with_variance(states, actions)
        return rewards, predicted_states, (state_variances / step_std.square()).sum(-1)

    rewards, predicted_states = simulator.step(states, actions)
    if measure == "cycle":
        assert inverse_dynamics is not None
        errors = compute_cycle_error(states, actions, predicted_states, inverse_dynamics, step_std)
        return rewards, predicted_states, errors

    ensemble = simulator.ensemble
    inputs = torch.cat([states, actions], -1).expand(ensemble.settings.members, -1, -1)
    disagreements = apply_in_chunks(lambda chunk: compute_disagreement(*ensemble(chunk))[:, None], inputs)
    return rewards, predicted_states, disagreements.squeeze(-1)
