"""Maps the task names in score files to the catalog's, and suggests corrections for the rest."""

import re
from difflib import get_close_matches

from benchmarks.config.presets import list_benchmark_tasks
from datamodules.envs.registry import find_benchmark_task


def resolve_task_name(spelling: str) -> str | None:
    """Return the catalog's name for ``spelling``, or None if it is not a benchmark task.

    Dreamer and TD-MPC prefix the suite, as in ``dmc_walker_walk``, and shorten ``ball_in_cup`` to ``cup``.
    """
    unprefixed = re.sub(r"(?i)^(dmc|dm_control|atari(100k)?)[-_/ ]", "", spelling)
    match = find_benchmark_task(re.sub(r"(?i)^cup(?=[-_ ]?catch$)", "ball_in_cup", unprefixed))
    return match[1] if match else None


def suggest_task_name(task: str) -> tuple[str, str] | None:
    """Return the family and name of the benchmark task that the unknown ``task`` probably misspells."""
    families = {name: family for family, names in list_benchmark_tasks().items() for name in names}
    matches = get_close_matches(task.lower(), families, n=1, cutoff=0.7)
    return (families[matches[0]], matches[0]) if matches else None
