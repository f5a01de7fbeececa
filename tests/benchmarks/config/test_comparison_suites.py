"""The suites in configs/comparisons, and the seed counts in the headers of the cycle suites."""

import math
import re

import numpy as np
import pytest
from scipy.stats import norm

from benchmarks.config.lightning_cli import validate_configs
from benchmarks.config.presets import CONFIG_DIRECTORY
from benchmarks.config.settings import flatten_settings
from benchmarks.reporting.published import REFERENCE_METHODS, get_preset_name, load_published_scores
from tests.helpers.suites import load_suite_arguments


def load_comparison(name, task):
    return load_suite_arguments(f"--config=configs/comparisons/{name}.yaml", f"--tasks={task}").run_configs


@pytest.mark.parametrize(
    ("name", "family", "task"), [("atari100k", "atari", "pong"), ("dmc500k", "dmc", "cheetah-run")]
)
def test_comparison_runs_the_method_of_every_published_column(name, family, task):
    columns = set(load_published_scores().query("family == @family")["method"]) - set(REFERENCE_METHODS)
    assert set(map(get_preset_name, columns)) <= {config["method"] for config in load_comparison(name, task)}


def test_mlr_control_differs_from_the_cycle_variant_only_in_the_cycle():
    runs = validate_configs(load_comparison("mlr_cycle", "reacher-easy"), workers=None)
    plain, control, cycle = (flatten_settings(run.settings["model"]).items() for run in runs)
    assert all(key.startswith("objectives.cycle.") for key, value in cycle if (key, value) not in control)
    assert [len(run.agent.objectives) for run in runs] == [1, 2, 3]
    assert all(key.startswith("objectives") for key, value in plain if (key, value) not in control)


@pytest.mark.parametrize("name", ["bbf_cycle", "mlr_cycle"])
def test_seed_counts_in_the_header_follow_from_the_published_spread(name):
    if name == "bbf_cycle":
        std, pair_count = (1.12 - 0.83) / (2 * norm.ppf(0.975)) * math.sqrt(3), 1
    else:
        std, pair_count = np.linalg.norm(load_published_scores().query("method == 'MLR'")["std"]) / 6, 3
    header = (CONFIG_DIRECTORY / f"comparisons/{name}.yaml").read_text()
    gains, seed_counts, [stated_std], [stated_z] = (
        np.array(re.search(pattern, header)[1].split(), float)
        for pattern in (r"#   gain(.*)", r"#   seeds(.*)", r"σ = ([\d.]+\d)", r"\(([\d.]+)·σ")
    )
    assert stated_std == pytest.approx(std, rel=2e-3)
    assert stated_z == pytest.approx(norm.isf(0.025 / pair_count) + norm.ppf(0.8), abs=0.005)
    assert seed_counts.tolist() == np.ceil(2 * (stated_z * stated_std / gains) ** 2).tolist()
