"""A dry run's estimates of memory, disk space and duration."""

import json

import pytest

from benchmarks import run, train
from benchmarks.config.lightning_cli import resolve_config, validate_configs
from benchmarks.profiling.estimates import Timing, estimate_resources, get_timing_key
from datamodules.runtime.errors import UserError
from tests.helpers.processes import BREAKOUT
from tests.helpers.suites import load_suite_arguments


def estimate_run(options, timings=()):
    [run_config] = load_suite_arguments(*options.split()).run_configs
    return estimate_resources(run_config, validate_configs([run_config], workers=None)[0], list(timings))


def make_timing(options, actions, seconds, workload_name="", units=1, step_seconds=0.0):
    [run_config] = load_suite_arguments(*options.split()).run_configs
    timing_key = json.loads(json.dumps(get_timing_key(run_config, workload_name)))
    return Timing(timing_key, run_config["task"], actions, seconds, units, step_seconds)


def test_duration_is_interpolated_by_action_count_among_timings_with_the_same_key():
    timings = [make_timing("--tasks pong", 6, 1.0), make_timing("--tasks boxing", 18, 4.0)]
    hours = 2 * 98_000 / 3600
    assert estimate_run("--tasks boxing", timings).hours == pytest.approx(4 * hours)
    assert estimate_run("--tasks amidar", timings).hours == pytest.approx(2 * hours)
    for options in "--tasks pong --model.batch_size 64", "--tasks pong --methods spr", "--tasks cheetah-run":
        assert estimate_run(options, timings).hours is None


def test_simulation_time_includes_evaluation_steps():
    timings = [make_timing("--tasks cheetah-run", 6, 0.0, step_seconds=3600)]
    assert estimate_run("--tasks cartpole-swingup", timings).hours == 12_500 + 21 * 10 * 125


def test_bmpo_workload_counts_follow_its_schedules():
    def count_units(workload_name, units=1):
        timings = [
            make_timing("--tasks hopper", 3, 3600 * (name == workload_name), name, units)
            for name in ("", "fit", "rollout", "plan")
        ]
        return estimate_run("--tasks pendulum --steps 1400", timings).hours

    assert count_units("") == 1200 * 20
    assert count_units("fit") == 2 * 20 * (1 + 2 + 2 + 3 + 4 + 4)  # 160, 320, … 960 rows, batches of 256
    assert count_units("rollout", units=2) == 1 + 1 + 2 + 3 + 4 + 5
    assert count_units("plan", units=6) == 1200


def test_disk_estimate_matches_two_checkpoints(tmp_path):
    [run_config] = load_suite_arguments(*BREAKOUT, "--steps=70", "--checkpoint.keep=true").run_configs
    (tmp_path / "run.json").write_text(json.dumps(run_config))
    assert train.main([f"--config={tmp_path}/run.json", f"--out={tmp_path}"]) == 0
    [checkpoint] = tmp_path.rglob("checkpoint.ckpt")
    estimated_bytes = estimate_resources(run_config, validate_configs([run_config])[0], []).disk_bytes
    assert estimated_bytes == pytest.approx(2 * checkpoint.stat().st_size, rel=0.15)


@pytest.mark.parametrize(
    ("options", "expected_line"),
    [
        ("--workers=2", "With 2 at once, at most:  replay  1.42 GB"),
        ("--trainer.devices=2", "With 1 at once, at most:  replay  1.42 GB"),
        ("--slurm=true", "With 3 at once, at most:  replay  2.13 GB"),
    ],
)
def test_memory_total_counts_concurrent_runs_and_ranks(options, expected_line, tmp_path, capsys):
    runs = ["--tasks=pong", "--seeds=[1,2,3]", "--trainer.accelerator=cpu", f"--out={tmp_path}"]
    assert run.main([*runs, options, "--dry_run"]) == 0
    assert expected_line in capsys.readouterr().out


def test_runs_validated_together_keep_their_own_configs():
    run_configs = load_suite_arguments(
        "--tasks=[pong,qbert,freeway,alien,hero]", "--methods=[curl,spr]"
    ).run_configs
    validated_runs = validate_configs(run_configs)
    assert [validated_run.settings for validated_run in validated_runs] == [
        resolve_config(run_config) for run_config in run_configs
    ]
    assert [validated_run.agent.spec.actions for validated_run in validated_runs[::2]] == [6, 6, 3, 18, 18]


@pytest.mark.parametrize("content", ["", "[1]", '{"spr/pong": {"seconds": 1}}', "\x80"])
def test_invalid_timings_file_raises(content, tmp_path):
    (tmp_path / "speed.json").write_text(content)
    with pytest.raises(UserError, match=r"not written by benchmarks\.speed"):
        run.main(["--tasks=pong", "--dry_run", f"--speed={tmp_path}/speed.json"])
