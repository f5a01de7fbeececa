"""Resolves a user-supplied task name to a task class and a canonical name."""

import re
from functools import cache

import gymnasium as gym

from datamodules.envs.atari import AtariTask
from datamodules.envs.dmc import DMCTask
from datamodules.envs.gym import GymTask
from datamodules.envs.mujoco import MuJoCoTask
from datamodules.envs.task import Task
from datamodules.runtime.errors import make_unknown_name_error


def find_task(query: str) -> tuple[type[Task], str]:
    """Resolve ``query`` to a benchmark task or else a Gymnasium id, without importing its module."""
    if match := find_benchmark_task(query):
        return match
    ids_by_lowercase = {name.lower(): name for name in gym.registry}
    if ":" in query or query.lower() in ids_by_lowercase:
        return GymTask, ids_by_lowercase.get(query.lower(), query)
    gymnasium_ids = ids_by_lowercase.values() if re.search(r"(?i)-v\d+$", query) else []
    raise make_unknown_name_error(
        "task",
        query,
        gymnasium_ids or AtariTask.list_names() + MuJoCoTask.list_names() + DMCTask.list_names(),
    )


@cache
def find_benchmark_task(query: str) -> tuple[type[Task], str] | None:
    """Resolve ``query`` to a benchmark task, or return None.

    Letter case, punctuation, and the prefix and suffix of a Gymnasium Atari id are ignored.
    """
    if _is_gymnasium_id(query):
        return None
    game = re.sub(r"(?i)^ALE/|(NoFrameskip|Deterministic)?-v\d$", "", query)
    for task_type, task_query in (AtariTask, game), (MuJoCoTask, query), (DMCTask, query):
        for name in task_type.list_names():
            if _normalize_name(name) == _normalize_name(task_query):
                return task_type, name
    return None


def _is_gymnasium_id(query: str) -> bool:
    """Return whether ``query`` has a module prefix, or is a version of a registered non-ALE id."""
    if ":" in query:
        return True
    version_match = re.fullmatch(r"(.+)-v\d+", query.lower())
    return version_match is not None and any(
        env_id.lower().rpartition("-v")[0] == version_match[1]
        and not str(spec.entry_point).startswith("ale_py")
        for env_id, spec in gym.registry.items()
    )


def _normalize_name(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())
