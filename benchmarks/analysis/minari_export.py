"""Writes a policy's episodes as a local Minari dataset.

It writes through Minari's storage class, because ``DataCollector`` requires JAX, and
``create_dataset_from_buffers`` leaves a partial dataset if it is interrupted.
"""

import re
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import gymnasium as gym
import minari
import numpy as np
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.namespace import create_namespace, list_local_namespaces
from minari.storage import get_dataset_path

from benchmarks.analysis.recording import Recording, get_method_name, record_episodes
from benchmarks.policy import Policy
from datamodules.envs.registry import find_task
from datamodules.runtime.errors import UserError
from datamodules.runtime.files import add_path_to_os_errors

DATASET_ID_PATTERN = re.compile(r"((?!data/)[-\w]{2,}/)*[-\w]+-v(0|[1-9]\d*)")
"""Stricter than Minari's own, which accepts ids that it cannot list, such as any in a namespace ``data``."""

STATE_BATCH_SIZE = 16
"""Concurrent episodes of states, where the policy takes most of the time. Those of images run singly."""


class DatasetSummary(NamedTuple):
    path: Path
    step_count: int
    mean_return: float


def export_dataset(policy: Policy, dataset_id: str, episode_count: int, seed: int) -> DatasetSummary:
    """Stream episodes into a hidden directory, and rename it when it is complete.

    Args:
        policy: The policy, which acts in its run's evaluation environment.
        dataset_id: The new dataset's ``[NAMESPACE/]NAME-vN``.
        episode_count: The number of episodes.
        seed: The seed from which each episode's seed is derived.
    """
    path = _find_unused_path(dataset_id)
    batch_size = 1 if policy.agent.spec.pixels else STATE_BATCH_SIZE
    step_count, total_return = 0, 0.0
    with (
        add_path_to_os_errors(path),
        TemporaryDirectory(prefix=".partial-", dir=get_dataset_path().resolve()) as staging_directory,
        closing(
            record_episodes(policy, policy.task, seed, episode_count, batch_size=batch_size)
        ) as recordings,
    ):
        staged_path = Path(staging_directory) / "dataset"  # unlike its parent, it has default permissions
        staged_path.mkdir()
        storage = _create_storage(staged_path / "data", policy, dataset_id)
        for index, recording in enumerate(recordings):
            _write_episode(storage, index, recording)
            step_count += len(recording.rewards)
            total_return += sum(recording.rewards)
            recording.observations.clear()  # before the next episode is recorded

        _find_unused_path(dataset_id)  # another export may have finished since
        namespace = dataset_id.rpartition("/")[0]
        if namespace and namespace not in list_local_namespaces():
            create_namespace(namespace)
        staged_path.rename(path)
    return DatasetSummary(path, step_count, total_return / episode_count)


def make_dataset_env(name: str, options: dict[str, Any]) -> gym.Env:
    """Create the evaluation environment of task ``name`` with ``options``, for ``recover_environment``.

    Exported datasets store the import path of this function.
    """
    task_type, name = find_task(name)
    return task_type(name, **options).make_env(training=False)


def _find_unused_path(dataset_id: str) -> Path:
    if not DATASET_ID_PATTERN.fullmatch(dataset_id):
        raise UserError(
            f"The dataset id must be [NAMESPACE/]NAME-vN, such as hopper/bmpo-v0, not {dataset_id!r}. A "
            "namespace has at least two characters, and is not 'data'."
        )
    path = get_dataset_path(dataset_id).resolve()
    if path.exists():
        raise UserError(f"The dataset {dataset_id} exists already, at {path}. Use another name or version.")
    return path


def _create_storage(path: Path, policy: Policy, dataset_id: str) -> MinariStorage:
    settings, options = policy.settings, asdict(policy.task)
    name = options.pop("name")
    env_spec = gym.envs.registration.EnvSpec(
        f"roundtrip/{re.sub(r'[^-\w]', '_', name)}",
        entry_point=f"{__name__}:{make_dataset_env.__name__}",
        kwargs={"name": name, "options": options},
        order_enforce=False,
        disable_env_checker=True,
    )
    with policy.make_env() as env:
        storage = MinariStorage.new(
            path, env.observation_space, env.action_space, env_spec, "hdf5", jpeg_encoding=False
        )
    method = get_method_name(policy)
    storage.update_metadata(
        {
            "dataset_id": dataset_id,
            "minari_version": minari.__version__,
            "algorithm_name": method,
            "description": f"Episodes of {method} on {name}, without exploration, after "
            f"{settings['steps']:,} environment steps of training with seed {settings['seed']}.",
            "requirements": ["roundtrip-rl"],
        }
    )
    return storage


def _write_episode(storage: MinariStorage, index: int, recording: Recording) -> None:
    if not recording.rewards:
        raise FloatingPointError(f"The simulation diverged at the first step of episode {index}.")
    rewards = np.array(recording.rewards)
    is_last_step = np.arange(len(rewards)) == len(rewards) - 1
    fields: dict[str, Any] = {
        "observations": np.asarray(recording.observations, storage.observation_space.dtype),
        "actions": np.asarray(recording.actions, storage.action_space.dtype),
        "rewards": rewards,
        "terminations": is_last_step & recording.terminated,
        "truncations": is_last_step & (not recording.terminated),
    }
    storage.update_episodes([EpisodeBuffer(seed=recording.seed, infos={}, **fields)])
    storage.update_episode_metadata([minari.EpisodeMetadataCallback()(fields)], [index])
