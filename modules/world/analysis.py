"""Model diagnostics on held-out trajectories, and BMPO's theoretical bounds."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from datamodules.envs.episode import Trajectory
from modules.world.normalizer import Normalizer
from modules.world.simulator import Dynamics, Policy

DEPTHS = (1, 2, 3, 5, 10)
"""The rollout depths h at which compounding errors are measured."""

MAX_SEGMENT_COUNT = 200


class ReturnGap(NamedTuple):
    bidirectional: float
    forward_only: float


def return_gap_bounds(
    backward_length: int,
    forward_length: int,
    policy_shift: float,
    model_error: float,
    discount: float = 0.99,
    max_reward: float = 1.0,
) -> ReturnGap:
    """Bound the gap between the true return and that of branched rollouts (Lai et al., arXiv 2007.01995).

    The two bounds are for k1 = ``backward_length`` steps backward and k2 = ``forward_length`` steps forward,
    and for k1 + k2 steps forward. ``policy_shift`` is ε_π, and ``model_error`` is ε_m in both directions.
    """
    total_length = backward_length + forward_length
    shift_term = discount ** (total_length + 1) * policy_shift / (1 - discount) ** 2
    shift_term += discount**total_length * policy_shift / (1 - discount)
    depths = max(backward_length, forward_length), total_length
    model_terms = (depth * model_error / (1 - discount) for depth in depths)
    return ReturnGap(*(2 * max_reward * (shift_term + model_term) for model_term in model_terms))


def compute_model_errors(
    trajectories: Sequence[Trajectory], forward_model: Dynamics, backward_model: Dynamics | None = None
) -> dict[str, float]:
    """Return one-step errors, and compounding errors for each h with 2h ≤ a trajectory's length."""
    errors = {}
    (states, next_states), (actions,), (rewards,) = extract_segments(trajectories, 1, max_count=5000)
    for direction, dynamics, input_states, expected_states in (
        ("forward", forward_model, states, next_states),
        ("backward", backward_model, next_states, states),
    ):
        if dynamics is not None:
            predicted_rewards, predicted_states = dynamics(input_states, actions)
            residuals = torch.column_stack([predicted_rewards - rewards, predicted_states - expected_states])
            errors[f"error/{direction}"] = residuals.square().mean()

    for h in DEPTHS:
        if 2 * h > _get_max_length(trajectories):
            break
        states, actions, _ = extract_segments(trajectories, 2 * h)
        errors[f"compounding/forward/{h}"] = _compute_multistep_errors(forward_model, states, actions).mean()
        forward_errors = _compute_multistep_errors(forward_model, states[h:], actions[h:])
        errors[f"at_depth/forward/{h}"] = forward_errors[-1]
        if backward_model is not None:
            reversed_states, reversed_actions = states[: h + 1].flip(0), actions[:h].flip(0)
            backward_errors = _compute_multistep_errors(backward_model, reversed_states, reversed_actions)
            errors[f"at_depth/backward/{h}"] = backward_errors[-1]
            errors[f"compounding/bidirectional/{h}"] = torch.cat([forward_errors, backward_errors]).mean()
    return {name: float(error) for name, error in errors.items()}


def compute_diversity_ratio(
    trajectories: Sequence[Trajectory], policy: Policy, dynamics: Dynamics, length: int = 20
) -> float:
    """Return the mean pairwise DTW distance of model rollouts, divided by that of real segments.

    It uses up to 32 segments of ``length`` steps, and one rollout from the first state of each.
    """
    length = max(1, min(length, _get_max_length(trajectories) // 2))
    real_states = extract_segments(trajectories, length, max_count=32).observations
    model_states = [real_states[0]]
    for _ in range(length):
        model_states.append(dynamics(model_states[-1], policy(model_states[-1]))[1])
    model_distance, real_distance = (
        compute_mean_dtw_distance(states.unbind(1), "squared euclidean")
        for states in (torch.stack(model_states), real_states)
    )
    return float(model_distance / real_distance)


def compute_standardized_diversity_ratio(generated: Sequence[Tensor], experts: Sequence[Tensor]) -> float:
    """Return the mean pairwise DTW distance of ``generated``, divided by that of ``experts``.

    Each trajectory of states, [T, O], is first standardized over its own time, as in CAT.

    Raises:
        ValueError: If a set has fewer than two trajectories, or the distance of ``experts`` is 0.
    """
    if min(len(generated), len(experts)) < 2:
        raise ValueError(f"Each set needs two trajectories, not {len(generated)} and {len(experts)}.")
    generated_distance, expert_distance = (
        compute_mean_dtw_distance([standardize_series(states) for states in trajectories])
        for trajectories in (generated, experts)
    )
    if expert_distance == 0:
        raise ValueError("The mean DTW distance of experts is 0.")
    return float(generated_distance / expert_distance)


def compute_mean_dtw_distance(
    series: Sequence[Tensor], cost: Literal["euclidean", "squared euclidean"] = "euclidean"
) -> Tensor:
    """Return the mean exact DTW distance over the unordered pairs of ``series``, each [T, O].

    A distance is the least sum of ``cost`` along an alignment. For the squared cost, it is that sum's root.
    """
    from dtaidistance import dtw_ndim  # imported lazily, since it loads matplotlib and SciPy

    arrays = [states.double().contiguous().cpu().numpy() for states in series]
    distances = dtw_ndim.distance_matrix_fast(arrays, compact=True, parallel=False, inner_dist=cost)
    return torch.tensor(distances).mean()


def standardize_series(states: Tensor) -> Tensor:
    """Give each dimension of ``states``, [T, O], mean 0 and population std 1. A constant one becomes 0."""
    normalizer = Normalizer(states.shape[1]).to(states.device, torch.float64)
    normalizer.fit_statistics(states.double())
    return normalizer(states)


def extract_segments(
    trajectories: Sequence[Trajectory], length: int, max_count: int = MAX_SEGMENT_COUNT
) -> Trajectory:
    """Return up to ``max_count`` evenly spaced segments of ``length`` steps, as [time, segments, ...]."""
    starts = [
        (trajectory, index)
        for trajectory in trajectories
        for index in range(len(trajectory.actions) - length + 1)
    ]
    stride = -(-len(starts) // max_count)
    segments = [
        (states[index : index + length + 1], actions[index : index + length], rewards[index : index + length])
        for (states, actions, rewards), index in starts[::stride]
    ]
    return Trajectory(*(torch.stack(field, dim=1) for field in zip(*segments, strict=True)))


def _get_max_length(trajectories: Sequence[Trajectory]) -> int:
    return max(len(trajectory.actions) for trajectory in trajectories)


def _compute_multistep_errors(dynamics: Dynamics, states: Tensor, actions: Tensor) -> Tensor:
    """Return ‖ŝ_i − s_i‖² at each depth i of an open-loop rollout from ``states[0]``, averaged over rows."""
    predicted_state, errors = states[0], []
    for action, expected_state in zip(actions, states[1:], strict=True):
        _, predicted_state = dynamics(predicted_state, action)
        errors.append((predicted_state - expected_state).square().sum(-1).mean())
    return torch.stack(errors)
