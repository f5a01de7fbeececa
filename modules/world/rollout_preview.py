"""Open-loop rollouts of state models along a real episode, for ``evaluate --rollouts``."""

from typing import NamedTuple

import torch
from torch import Tensor

from datamodules.runtime.errors import UserError
from modules.world.ensemble import Ensemble
from modules.world.simulator import Dynamics, EnsembleSimulator

MAX_DEPTH = 10
SAMPLE_COUNT = 10


class StateRollouts(NamedTuple):
    """S sampled rollouts of K steps from each of N real states. Index k holds the states at depth k."""

    start_indices: Tensor  # [N]: the time t of each start state
    forward: Tensor  # [K + 1, S, N, O]: the predictions of s_(t+k)
    backward: Tensor | None  # [K + 1, S, N, O]: the predictions of s_(t−k)


def predict_state_rollouts(
    states: Tensor, actions: Tensor, forward_model: Dynamics, backward_model: Dynamics | None = None
) -> StateRollouts:
    """Apply the models to an episode's real actions, from each state that has K steps on both sides.

    Args:
        states: The states of the episode, [T + 1, O].
        actions: Its actions, [T, A], with T ≥ 2.
        forward_model: Predicts the next state.
        backward_model: Predicts the previous state, from a state and the action that led to it.
    """
    depth = min(MAX_DEPTH, len(actions) // 2)
    start_indices = torch.arange(depth, len(states) - depth, device=states.device)
    row_indices = start_indices.repeat(SAMPLE_COUNT)

    def unroll_model(model: Dynamics, action_offsets: range) -> Tensor:
        predictions = [states[row_indices]]
        for offset in action_offsets:
            predictions.append(model(predictions[-1], actions[row_indices + offset])[1])
        return torch.stack(predictions).unflatten(1, (SAMPLE_COUNT, -1))

    return StateRollouts(
        start_indices,
        unroll_model(forward_model, range(depth)),
        None if backward_model is None else unroll_model(backward_model, range(-1, -depth - 1, -1)),
    )


def predict_ensemble_rollouts(
    states: Tensor, actions: Tensor, rng: torch.Generator, *ensembles: Ensemble
) -> StateRollouts:
    """Call :func:`predict_state_rollouts` with the forward and, if given, the backward of ``ensembles``.

    Each step samples an elite and its Gaussian with ``rng``, as MBPO's rollouts do.
    """
    if not all(ensemble.is_fitted for ensemble in ensembles):
        raise UserError("The run ended before its dynamics model was first fitted, so it has no rollouts.")
    return predict_state_rollouts(
        states, actions, *(EnsembleSimulator(ensemble, rng).step for ensemble in ensembles)
    )
