"""Collects on-policy rollouts from several environments, with one call of the policy per step."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from datamodules.envs.episode import Episode
from datamodules.runtime.seeding import derive_seed


class RolloutSource(StrEnum):
    """The episodes of a rollout."""

    TASK = "task"  # the plain task
    CORRECTION = "correction"  # distorted sequences from a random index, which train the corrector
    GENERATION = "generation"  # complete distorted sequences, whose corrections replace the demonstrations


class Rollout(NamedTuple):
    """T steps of N environments. After the last step of an episode, the observation is the next one's first.

    Attributes:
        rollout_index: The number of earlier rollouts from the same source.
        actions: The sampled actions, which the environments received clipped to [−1, 1].
        not_done: False where a step ended its episode, by termination or truncation.
    """

    rollout_index: int
    observations: Tensor  # [T + 1, N, O]
    actions: Tensor  # [T, N, A]
    not_done: Tensor  # [T, N]


class RolloutCollector:
    """Steps ``envs`` in lockstep. An episode continues from one rollout to the next.

    Args:
        envs: The environments, which :meth:`close_envs` closes.
        seed: The seed from which each episode's seed is derived.
    """

    def __init__(self, envs: Sequence[gym.Env], seed: int) -> None:
        self.envs, self.seed = envs, seed
        self.episode_count = self.rollout_count = 0
        self.episodes = [self._start_episode(env) for env in envs]
        self.observations = [self._stack_observations()]
        self.actions: list[np.ndarray] = []
        self.not_done: list[np.ndarray] = []

    @property
    def step_count(self) -> int:
        """The number of agent steps in the incomplete rollout, over all environments."""
        return len(self.actions) * len(self.envs)

    def step_envs(self, actions: np.ndarray) -> list[Episode]:
        """Apply ``actions``, [N, A], reset each environment whose episode ends, and return those episodes."""
        ended_episodes, not_done = [], np.ones(len(actions), bool)
        for index, (episode, action) in enumerate(zip(self.episodes, actions.clip(-1, 1), strict=True)):
            if episode.step(action).reset:
                ended_episodes.append(episode)
                self.episodes[index], not_done[index] = self._start_episode(episode.env), False
        self.observations.append(self._stack_observations())
        self.actions.append(actions)
        self.not_done.append(not_done)
        return ended_episodes

    def finish_rollout(self) -> Rollout:
        """Return the steps since the previous call, on the CPU."""
        rollout = Rollout(self.rollout_count, *self._stack_rows())
        self.observations, self.actions, self.not_done = self.observations[-1:], [], []
        self.rollout_count += 1
        return rollout

    def close_envs(self) -> None:
        for env in self.envs:
            env.close()

    def state_dict(self) -> dict[str, Any]:
        return {
            "episode_count": self.episode_count,
            "rollout_count": self.rollout_count,
            "rows": self._stack_rows(),
            "episodes": [episode.state_dict() for episode in self.episodes],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Replay the saved episodes. One that an environment does not reproduce is truncated."""
        self.episode_count, self.rollout_count = state_dict["episode_count"], state_dict["rollout_count"]
        self.observations, self.actions, self.not_done = (
            list(rows.numpy().copy()) for rows in state_dict["rows"]
        )
        for index, (env, state) in enumerate(zip(self.envs, state_dict["episodes"], strict=True)):
            if (episode := Episode.replay_from_state(env, state)) is None:
                print("note: an environment did not reproduce its episode, so it is truncated.", flush=True)
                episode = self._start_episode(env)
                if self.not_done:
                    self.not_done[-1][index] = False
            self.episodes[index] = episode
        self.observations[-1] = self._stack_observations()

    def _start_episode(self, env: gym.Env) -> Episode:
        self.episode_count += 1
        return Episode(env, derive_seed(self.seed, "episode", self.episode_count))

    def _stack_observations(self) -> np.ndarray:
        return np.array([episode.observation for episode in self.episodes])

    def _stack_rows(self) -> list[Tensor]:
        return [torch.from_numpy(np.array(rows)) for rows in (self.observations, self.actions, self.not_done)]
