"""An expert's episodes in memory: their hash, and the check that they belong to a task."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datamodules.envs import Task
from datamodules.envs.episode import Episode
from datamodules.runtime.errors import UserError

REPLAYED_STEP_COUNT = 5
"""The compared steps of each demonstration. A longer open-loop replay would amplify rounding errors."""

REPLAY_TOLERANCE = 1e-3


class Demonstration(NamedTuple):
    """An episode of T steps from ``reset(seed=seed)``. ``seed`` is None if the dataset does not record it."""

    seed: int | None
    states: np.ndarray  # [T + 1, O], float32
    actions: np.ndarray  # [T, A], float32 in [-1, 1]
    episode_return: float
    terminated: bool


def compute_demonstrations_sha256(demonstrations: Sequence[Demonstration]) -> str:
    """Hash the values of ``demonstrations``, independently of their dataset's name and file layout."""
    digest = hashlib.sha256()
    for seed, states, actions, episode_return, terminated in demonstrations:
        digest.update(repr((seed, states.shape, actions.shape, episode_return, terminated)).encode())
        digest.update(states.tobytes() + actions.tobytes())
    return digest.hexdigest()


def validate_demonstrations(demonstrations: Sequence[Demonstration], task: Task, dataset_id: str) -> None:
    """Raise ``UserError`` unless ``task`` reproduces the start of each demonstration that has a seed."""
    with task.make_env(training=True) as env:
        for index, (seed, states, actions, *_) in enumerate(demonstrations):
            if seed is None:
                continue
            episode = Episode(env, seed)
            for step, expected_state in enumerate(states[: REPLAYED_STEP_COUNT + 1]):
                if step and not episode.done:
                    episode.step(actions[step - 1])
                if not np.allclose(episode.observation, expected_state, REPLAY_TOLERANCE, REPLAY_TOLERANCE):
                    raise UserError(
                        f"{task.name} does not reproduce step {step} of episode {index} in {dataset_id} from "
                        "its seed and actions. Use a dataset of this task, with the same env options."
                    )


def record_random_demonstrations(task: Task, episode_count: int, max_steps: int) -> list[Demonstration]:
    """Return ``episode_count`` episodes of at most ``max_steps`` uniformly random actions in ``task``."""
    demonstrations, action_dim = [], task.get_spec().actions
    with task.make_env(training=True) as env:
        for seed in range(episode_count):
            episode, rng = Episode(env, seed), np.random.default_rng(seed)
            while not episode.done and len(episode.actions) < max_steps:
                result = episode.step(rng.uniform(-1, 1, action_dim).astype(np.float32))
            states, actions = np.array(episode.states), np.array(episode.actions)
            demonstrations.append(
                Demonstration(seed, states, actions, episode.episode_return, result.terminal)
            )
    return demonstrations
