"""The interface between experience collection and an agent."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from datamodules.envs.episode import PolicyState
from datamodules.phases import PhaseIteration, TrainingPhase
from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler
from datamodules.runtime.seeding import make_generator


class ActingPolicy(Protocol):
    """The interface that experience collection requires of an agent."""

    def act(
        self, observations: Tensor, rng: torch.Generator, explore: bool, policy_states: Sequence[PolicyState]
    ) -> Tensor: ...

    def make_sampler(self, replay_buffer: ReplayBuffer) -> Sampler: ...

    def iterate_training_phases(self, warmup: int) -> Iterator[TrainingPhase]: ...

    def is_learning(self, step: "StepContext") -> bool: ...

    def write_transition(self, step: "StepContext") -> None:
        """Call ``step.replay_buffer.write_staged``, immediately or as part of the update for ``step``."""


class StepContext(NamedTuple):
    """The agent step that was just collected, and the replay buffer from which to sample minibatches.

    Attributes:
        env_step: The number of environment steps before this one (i). Schedules are functions of it.
        warmup: The environment step at which learning starts.
        episode_return: The return of the episode if this step ended it, and otherwise None.
        seed: The seed of the run.
        terminal: Whether the transition is terminal for bootstrapping.
        set_next_action: Receives the action of the next step, if the agent selects it during its update.
        episode_success: The ``is_success`` of the episode if this step ended it, and otherwise None.
        phase: The iteration of a training phase, if this batch is one instead of an agent step.
    """

    env_step: int
    warmup: int
    episode_return: float | None
    replay_buffer: ReplayBuffer
    seed: int
    terminal: bool = False
    set_next_action: Callable[[Any], None] | None = None
    episode_success: bool | None = None
    phase: PhaseIteration | None = None

    def make_generator(self, purpose: str) -> torch.Generator:
        """Return a generator seeded from the seed of the run, ``purpose``, ``env_step`` and ``phase``."""
        if self.phase:
            purpose = f"{purpose}/{self.phase.name}/{self.phase.index}"
        return make_generator(self.replay_buffer.device, self.seed, purpose, self.env_step)
