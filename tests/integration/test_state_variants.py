"""XQC and the rollout criteria give the same results with graphs, after a resume and on two ranks."""

import subprocess
import sys

import pytest
import torch

from tests.helpers.graph_cases import train_case
from tests.helpers.state_variants import VARIANTS, train_in_float64

SLOW_VARIANTS = ("bmpo_disagreement", "bmpo_variance_matched")
"""Their state and their graphs are those of ``mbpo_cycle``, with BMPO's added."""


@pytest.mark.parametrize(
    "variant", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW_VARIANTS)) for name in VARIANTS]
)
def test_resumed_run_with_emulated_graphs_equals_an_uninterrupted_eager_run(variant, tmp_path):
    _, expected = train_case("steer", VARIANTS[variant], False)
    agents, actual = train_case("steer", VARIANTS[variant], "emulate", checkpoint_directory=tmp_path)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    for agent in agents:
        acceleration = agent.describe_acceleration()
        assert (acceleration["cuda_graph"], acceleration["fallback_reasons"]) == ("emulate", [])


@pytest.mark.slow
def test_two_ranks_match_one_process(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.helpers.state_variants", tmp_path], check=True)
    for variant in VARIANTS:
        rank_zero_state, rank_one_state = (torch.load(tmp_path / f"{variant}{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(rank_zero_state, rank_one_state, rtol=0, atol=0)
        torch.testing.assert_close(rank_zero_state, train_in_float64(variant, seed=0), rtol=1e-9, atol=1e-9)
