"""Reads demonstrations from a local Minari dataset, as JSON and numeric HDF5 arrays.

Minari's own loader may create the environment that a dataset names, which imports its entry point.
"""

import json
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from datamodules.envs import EnvSpec
from datamodules.imitation.demonstrations import Demonstration
from datamodules.runtime.errors import UserError

MAX_EPISODE_LENGTH = 1_000_000
"""The limit for a task without a time limit, which bounds the memory that a file can request."""


def format_export_hint(dataset_id: str) -> str:
    """Return the sentence that tells how to create the dataset ``dataset_id``."""
    return f"Create it from a trained run: roundtrip export RUN --minari {dataset_id} --episodes 3"


def read_demonstrations(dataset_id: str, spec: EnvSpec, episode_count: int | None) -> list[Demonstration]:
    """Return the first episodes of a dataset, with actions rescaled from its action space to [−1, 1].

    Args:
        dataset_id: The dataset's ``[NAMESPACE/]NAME-vN``, under ``MINARI_DATASETS_PATH``.
        spec: The spaces and time limit that the episodes must have.
        episode_count: The number of episodes. None reads all.
    """
    if missing := [name for name in ("minari", "h5py") if not find_spec(name)]:
        raise UserError(f"data.demonstrations requires {missing[0]}: pip install 'roundtrip-rl[minari]'")
    from minari.storage import get_dataset_path

    directory = get_dataset_path(dataset_id) / "data"
    if not directory.is_dir():
        raise UserError(
            f"The dataset {dataset_id} is not in {get_dataset_path()}. {format_export_hint(dataset_id)}"
        )
    try:
        return _read_episodes(directory, spec, episode_count)
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise UserError(f"Cannot use the dataset {dataset_id}: {cause:.200}.") from None


def _read_episodes(directory: Path, spec: EnvSpec, episode_count: int | None) -> list[Demonstration]:
    import h5py  # type: ignore[import-untyped]

    metadata = json.loads((directory / "metadata.json").read_bytes())
    if metadata["data_format"] != "hdf5":
        raise ValueError(f"its data_format is {metadata['data_format']!r}, not 'hdf5'")
    stored_count = metadata["total_episodes"]
    if stored_count < (episode_count or 1):
        raise ValueError(f"it has {stored_count} episode(s), and {episode_count or 1} are required")
    bounds = _parse_action_bounds(json.loads(metadata["action_space"]), spec.actions)
    with h5py.File(directory / "main_data.hdf5", "r") as file:
        return [
            _read_episode(_get_local_member(file, f"episode_{index}"), spec, *bounds)
            for index in range(episode_count or stored_count)
        ]


def _parse_action_bounds(space: dict[str, Any], action_dim: int) -> tuple[np.ndarray, np.ndarray]:
    if space["type"] != "Box" or space["shape"] != [action_dim]:
        raise ValueError(f"its action space is not a Box of the task's shape, ({action_dim},)")
    low, high = (np.array(space[key], np.float64).reshape(action_dim) for key in ("low", "high"))
    if not (np.isfinite(high - low).all() and (low < high).all()):
        raise ValueError("its action space needs finite bounds, with low < high")
    return low, high


def _read_episode(group: Any, spec: EnvSpec, low: np.ndarray, high: np.ndarray) -> Demonstration:
    length, max_length = len(_get_local_member(group, "actions")), spec.time_limit or MAX_EPISODE_LENGTH
    if not 1 <= length <= max_length:
        raise ValueError(f"{group.name} has {length} steps, and the task allows 1 to {max_length}")
    states = _read_array(group, "observations", (length + 1, *spec.observation_shape))
    actions = (_read_array(group, "actions", (length, spec.actions)) - (high + low) / 2) / ((high - low) / 2)
    seed = int(group.attrs["seed"]) if "seed" in group.attrs else None
    if seed is not None and seed < 0:
        raise ValueError(f"{group.name} has the negative seed {seed}")
    return Demonstration(
        seed,
        states.astype(np.float32),
        actions.clip(-1, 1).astype(np.float32),
        math.fsum(_read_array(group, "rewards", (length,))),
        bool(_read_array(group, "terminations", (length,))[-1]),
    )


def _read_array(group: Any, name: str, expected_shape: tuple[int, ...]) -> np.ndarray:
    array = _get_local_member(group, name)
    if (shape := getattr(array, "shape", None)) != expected_shape:
        raise ValueError(f"{array.name} has shape {shape}, and the task requires {expected_shape}")
    if array.dtype.kind not in "biuf" or array.external or array.is_virtual:
        raise ValueError(f"{array.name} is not a numeric array that is stored in the file")
    values = np.asarray(array[()], np.float64)
    if not (np.abs(values) <= np.finfo(np.float32).max).all():
        raise ValueError(f"{array.name} has a non-finite value")
    return values


def _get_local_member(group: Any, name: str) -> Any:
    """Return the member ``name`` of ``group``, without following a link, which can name another file."""
    import h5py

    if not isinstance(group.get(name, getlink=True), h5py.HardLink):
        raise ValueError(f"{group.name.rstrip('/')}/{name} is missing, or is a link")
    return group[name]
