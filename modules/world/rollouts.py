"""Forward and backward model rollouts, and the sampling of their start states."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from datamodules.replay.batches import TransitionBatch
from modules.world.simulator import Dynamics, Policy


def generate_rollout_steps(
    states: Tensor,
    length: int,
    policy: Policy,
    dynamics: Dynamics,
    is_terminal: Callable[[Tensor], Tensor],
    discount: float,
    backward: bool = False,
) -> Iterator[TransitionBatch]:
    """Yield the transitions of up to ``length`` steps from ``states``, as (s, a, r, s′) even if ``backward``.

    A row's rollout ends after a terminal transition or a non-finite prediction.
    """
    for _ in range(length):
        if not len(states):
            return
        actions = policy(states)
        rewards, predicted_states = dynamics(states, actions)
        transitions, continues = make_step_transitions(
            states, actions, rewards, predicted_states, is_terminal, discount, backward
        )
        yield transitions
        states = predicted_states[continues]


def make_step_transitions(
    states: Tensor,
    actions: Tensor,
    rewards: Tensor,
    predicted_states: Tensor,
    is_terminal: Callable[[Tensor], Tensor],
    discount: float,
    backward: bool,
) -> tuple[TransitionBatch, Tensor]:
    """Return the transitions of one step from ``states``, and the mask of the rows that continue."""
    earlier_states, later_states = (predicted_states, states) if backward else (states, predicted_states)
    not_done = ~is_terminal(later_states)
    discounts = discount * not_done.to(rewards.dtype)
    transitions = TransitionBatch(earlier_states, actions, rewards, discounts, later_states)
    return transitions, not_done & predicted_states.sum(-1).isfinite()


def select_transitions(transitions: TransitionBatch, mask: Tensor) -> TransitionBatch:
    """Return the rows of ``transitions`` at which ``mask`` is true."""
    return TransitionBatch(*(field[mask] for field in transitions))


def sample_start_states(values: Tensor, beta: float, rng: torch.Generator) -> tuple[Tensor, Tensor]:
    """Sample ``len(values)`` indices with probability proportional to exp(β′·value). Return them and β′.

    β′ is ``beta``, capped so that the ratio of any two probabilities is at most e¹⁰.
    """
    capped_beta = (10 / (values.max() - values.min())).clamp(max=beta)
    if not capped_beta.isfinite():
        raise FloatingPointError("The value estimates of the rollouts' start states are not finite.")
    probabilities = (capped_beta * values).double().softmax(0)
    return torch.multinomial(probabilities, len(values), replacement=True, generator=rng), capped_beta
