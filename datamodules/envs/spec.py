"""The description of an environment that agents and the replay buffer depend on."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from datamodules.envs.termination import IntervalRule


@dataclass(frozen=True)
class EnvSpec:
    """The observation shape, action space and time limit of a task.

    Args:
        observation_shape: The channels, height and width of a uint8 frame stack, oldest frame first; or the
            length of a float32 state.
        actions: The number of discrete actions, or the dimension of continuous actions, which lie in [-1, 1].
        discrete: Whether an action is an integer index.
        frame_stack: The number of frames in an observation.
        zero_padding: Whether the first frame stack of an episode is padded with zeros instead of copies of
            the first frame.
        env_steps_per_action: The number of environment steps in one agent step.
        time_limit: The number of agent steps after which an episode is truncated, if known.
        termination_rule: Maps states, [..., O], to whether they are terminal. Model rollouts require it.
    """

    observation_shape: tuple[int, ...]
    actions: int
    discrete: bool
    frame_stack: int = 1
    zero_padding: bool = False
    env_steps_per_action: int = 1
    time_limit: int | None = None
    termination_rule: Callable[[Tensor], Tensor] | IntervalRule | None = None

    @property
    def pixels(self) -> bool:
        return len(self.observation_shape) == 3

    @property
    def frame_shape(self) -> tuple[int, ...]:
        channels, *image_shape = self.observation_shape
        return (channels // self.frame_stack, *image_shape)

    def is_interval_boundary(self, env_steps: int, period: int) -> bool:
        """Return whether the agent step that reached ``env_steps`` reached a multiple of ``period``, or 0."""
        return env_steps % period < self.env_steps_per_action

    def count_agent_steps(self, env_steps: int) -> int:
        """Return the number of agent steps that cover ``env_steps`` environment steps."""
        return -(-env_steps // self.env_steps_per_action)

    def is_terminal(self, states: Tensor) -> Tensor:
        """Apply ``termination_rule`` to ``states``, [..., O]. Without a rule, no state is terminal."""
        if self.termination_rule is None:
            return torch.zeros_like(states[..., 0], dtype=torch.bool)
        return self.termination_rule(states)

    def sample_random_actions(self, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
        """Sample uniform actions with ``rng``: indices of ``shape``, or vectors, [*shape, A]."""
        if self.discrete:
            return torch.randint(self.actions, shape, generator=rng, device=rng.device)
        return 2 * torch.rand((*shape, self.actions), generator=rng, device=rng.device) - 1
