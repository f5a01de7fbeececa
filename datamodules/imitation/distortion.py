"""Demonstrations with noisy actions, and the task of correcting them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import gymnasium as gym
import numpy as np

from datamodules.envs import EnvSpec, Task
from datamodules.imitation.demonstrations import Demonstration
from datamodules.runtime.seeding import derive_seed


@dataclass
class DistortedSequences:
    """The sequences a′_t = a_t + U(−σ, σ), each a function of ``seed`` and its index.

    :class:`~datamodules.imitation.CorrectionDataModule` documents the settings.

    Attributes:
        start_limits: By sequence index, the number of steps at which an episode can start, once it is known.
        replayed_step_count: The open-loop agent steps that have found those limits or reached a start.
    """

    demonstrations: Sequence[Demonstration]
    distortion: float
    sequence_count: int
    success_margin: float
    seed: int
    start_limits: dict[int, int] = field(default_factory=dict)
    replayed_step_count: int = 0

    def make_sequence(self, index: int) -> tuple[Demonstration, np.ndarray]:
        """Return the demonstration of sequence ``index``, and its distorted, unclipped actions."""
        demonstration = self.demonstrations[index % len(self.demonstrations)]
        rng = np.random.default_rng(derive_seed(self.seed, "distortion", index))
        noise = rng.uniform(-self.distortion, self.distortion, demonstration.actions.shape)
        return demonstration, (demonstration.actions + noise).astype(np.float32)


@dataclass(frozen=True)
class DistortedActionTask(Task):
    """``task`` along a distorted sequence, with observations [a′, s].

    Training draws from the first ``sequence_count`` sequences, and evaluation distorts new ones.

    Args:
        task: The task of the demonstrations.
        sequences: The distorted sequences.
        has_random_start: Whether an episode starts in the first third of its sequence, instead of at index 0.
    """

    task: Task
    sequences: DistortedSequences
    has_random_start: bool = False

    def make_env(self, training: bool) -> gym.Env:
        return DistortedActionEnv(
            self.task.make_env(training), self.sequences, self.has_random_start, is_held_out=not training
        )

    def get_spec(self) -> EnvSpec:
        spec = self.task.get_spec()
        shape = (spec.actions + spec.observation_shape[0],)
        return replace(spec, observation_shape=shape, termination_rule=None)


class DistortedActionEnv(gym.Wrapper):
    """The environment of :class:`DistortedActionTask`. The seed of ``reset`` selects the sequence and start.

    An episode is truncated at the end of its sequence. Its last step reports ``is_success``.
    """

    def __init__(
        self, env: gym.Env, sequences: DistortedSequences, has_random_start: bool, is_held_out: bool
    ) -> None:
        super().__init__(env)
        self.sequences, self.has_random_start, self.is_held_out = sequences, has_random_start, is_held_out
        demonstration = sequences.demonstrations[0]
        size = demonstration.actions.shape[1] + demonstration.states.shape[1]
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        sequences, rng = self.sequences, np.random.default_rng(seed)
        index = int(rng.integers(sequences.sequence_count))
        if self.is_held_out:
            index = sequences.sequence_count + int(rng.integers(2**62))
        self.demonstration, self.distorted_actions = sequences.make_sequence(index)
        start_index = 0
        if self.has_random_start:
            if index not in sequences.start_limits:
                self._replay_prefix(math.ceil(len(self.distorted_actions) / 3))
                sequences.start_limits[index] = self.step_index
            start_index = int(rng.integers(sequences.start_limits[index]))
        return self._add_distorted_action(self._replay_prefix(start_index)), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        state, reward, terminated, truncated, info = self._step_task(action)
        truncated = truncated or self.step_index == len(self.distorted_actions)
        if (terminated or truncated) and "is_success" not in info:
            info = info | {"is_success": self._is_successful(terminated) and not info.get("physics_error")}
        return self._add_distorted_action(state), reward, terminated, truncated, info

    def _replay_prefix(self, step_count: int) -> np.ndarray:
        """Reset, apply ``step_count`` distorted actions unless the episode ends, and return the state."""
        state, _ = self.env.reset(seed=self.demonstration.seed)
        self.step_index, self.sequence_return = 0, 0.0
        for action in self.distorted_actions[:step_count]:
            state, _, terminated, truncated, _ = self._step_task(action)
            if terminated or truncated:
                break
        self.sequences.replayed_step_count += self.step_index
        return state

    def _step_task(self, action: np.ndarray) -> tuple[np.ndarray, Any, bool, bool, dict[str, Any]]:
        result = self.env.step(np.minimum(np.maximum(action, -1), 1))  # twice as fast as np.clip
        self.step_index += 1
        self.sequence_return += float(result[1])
        return result

    def _is_successful(self, terminated: bool) -> bool:
        expert_return = self.demonstration.episode_return
        min_return = expert_return - self.sequences.success_margin * abs(expert_return)
        return self.sequence_return >= min_return and (self.demonstration.terminated or not terminated)

    def _add_distorted_action(self, state: np.ndarray) -> np.ndarray:
        """Prepend a′ to ``state``. The final observation repeats the last a′."""
        index = min(self.step_index, len(self.distorted_actions) - 1)
        return np.concatenate([self.distorted_actions[index], state])
