"""The cases that benchmarks.speed selects, and its counts for agents with training phases."""

import pytest

from benchmarks.config.command_line import parse_command_line
from benchmarks.config.lightning_cli import validate_configs
from benchmarks.config.presets import apply_presets, list_methods
from benchmarks.profiling.cases import CPU_SKIPPED_METHODS, select_cases
from benchmarks.profiling.measurement import count_case_host_operations


def list_cases(*arguments):
    return list(select_cases(parse_command_line(["--trainer.accelerator=cpu", *arguments]), []))


def test_a_cpu_skips_the_largest_methods_unless_they_are_selected(capsys):
    assert set(CPU_SKIPPED_METHODS) <= set(list_methods())
    cases = list_cases("--tasks=pong")
    assert {"playvirtual/pong", "bbf_small/pong"} <= set(cases) and "bbf/pong" not in cases
    assert "skips bbf, bbf_cycle, bbf_rr8, simple, unless --methods" in capsys.readouterr().out
    assert list_cases("--tasks=pong", "--methods=simple") == [
        f"simple/pong{name}" for name in ("", ":rollout", ":ppo")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "workload_name"), [("dreamer", ""), ("slac", ""), ("slac", "pretraining")]
)
def test_counts_are_those_of_a_captured_update_with_short_phases(method, workload_name):
    [run] = validate_configs([apply_presets({"method": method, "task": "cheetah-run", "env.shadows": False})])
    counts = count_case_host_operations(run.settings, workload_name, run.agent)
    assert 0 < counts["eager_ops_per_step"] < 100 and 1 <= counts["host_syncs_per_step"] <= 2
