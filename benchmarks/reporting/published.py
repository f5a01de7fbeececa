"""The published scores with their sources, and the benchmarks' normalization ranges."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

import pandas as pd

from benchmarks.config.custom_methods import normalize_method_name

REFERENCE_METHODS = ("Human", "Random")


class Source(NamedTuple):
    """A file in ``published/``. ``digits`` is the precision of its scores, and ``credit`` their origin."""

    file_name: str
    family: str
    digits: int
    credit: str


TALK_CREDIT = "Yu et al., NeurIPS 2021 (arXiv 2106.04152)"
SOURCES = (
    Source("atari100k.csv", "atari", 1, TALK_CREDIT),
    Source("dmc.csv", "dmc", 0, TALK_CREDIT),
    Source("bbf.csv", "atari", 0, "the runs released by Schwarzer et al. (arXiv 2305.19452)"),
    Source("mlr.csv", "dmc", 0, "Yu et al., 2022 (microsoft/Mask-based-Latent-Reconstruction)"),
    Source("slac.csv", "dmc", 0, "the runs released by Lee et al. (arXiv 1907.00953)"),
    Source(
        "dreamer.csv",
        "dmc",
        0,
        "the runs released by Hafner et al. (arXiv 1912.01603), 5k steps after this budget; these appear to "
        "average the preceding 100k steps, which understates the final policy",
    ),
)

PRESETS_BY_COLUMN = {
    "SAC+AE": "sac_ae",
    "SPR†": "spr",
    "BBF-RR2": "bbf",
    "SLAC-official": "slac",
    "Dreamer-official": "dreamer",
}
"""The presets whose names are not those of their published columns."""


@cache
def load_published_scores() -> pd.DataFrame:
    """Return the scores, with the columns family, env_steps, task, method, mean, std, digits and credit."""
    return pd.concat(map(_read_source, SOURCES), ignore_index=True)


def get_preset_name(column: str) -> str:
    """Return the name of the preset that implements the method of the published ``column``."""
    return PRESETS_BY_COLUMN.get(column, normalize_method_name(column))


def format_credits(columns: list[str], scores: pd.DataFrame) -> str:
    """Return the sentences that give the source of each of ``columns``, whose rows are in ``scores``."""
    sources = scores[scores["method"].isin(columns)].groupby("credit", sort=False)["method"].unique()
    sentences = [f"{', '.join(methods)}: from {credit}." for credit, methods in sources.items()]
    return " ".join(["Published scores were not run here.", *sentences])


@cache
def get_normalization_range(family: str | None, task: str) -> tuple[float, float] | None:
    """Return the scores on ``task`` that normalize to 0 and 1, or None if ``family`` defines none."""
    if family == "dmc":
        return 0, 1000
    means = load_published_scores().query("family == 'atari'").set_index(["task", "method"])["mean"]
    return (means[task, "Random"], means[task, "Human"]) if family == "atari" and task in means else None


def _read_source(source: Source) -> pd.DataFrame:
    with (files(__package__) / "published" / source.file_name).open("rb") as file:
        table = pd.read_csv(file)
    if source.family == "atari":  # a row per game and a column per method
        table = table.rename(columns={"game": "task"}).melt("task", var_name="method", value_name="mean")
        table["env_steps"] = 100_000
    else:
        table = table.replace({"SPR": "SPR†"})
    return table.assign(family=source.family, digits=source.digits, credit=source.credit)
