"""``roundtrip tune`` with real training processes."""

import os
import shlex
import signal

import pytest

from benchmarks.api import load_results
from benchmarks.config.command_line import parse_command_line
from benchmarks.config.yaml_io import load_yaml
from benchmarks.tuning.search import load_search
from benchmarks.tuning.study import sample_parameters
from tests.helpers.faults import SLOW_CALLBACK
from tests.helpers.processes import (
    has_reached_step,
    kill_process_tree,
    read_result,
    run_command,
    start_command,
    wait_until,
)
from tests.helpers.searches import (
    GAIN_KEY,
    OPTIMAL_GAIN,
    TASK_DIRECTORY,
    read_ranking,
    read_trials,
    write_search,
)

pytestmark = pytest.mark.slow


def test_search_finds_the_known_optimum(tmp_path):
    arguments = write_search(tmp_path, {GAIN_KEY: {"low": 0.0, "high": 10.0}}, trials=12, random_trials=5)
    output = run_command("tune", *arguments, "--workers=2")
    best_gain = load_yaml(tmp_path / "out/best.yaml")["env"]["options"]["gain"]
    assert best_gain == pytest.approx(OPTIMAL_GAIN, abs=0.5)

    _, command, *options = shlex.split(output.splitlines()[-1])
    run_command(command, *options, "--seeds=2")
    [fresh_score] = load_results(tmp_path / "out-best")["score"]
    assert fresh_score == pytest.approx(float(read_ranking(tmp_path)[0]["score"]), abs=1e-3)


def test_search_continues_after_sigkill_and_ctrl_c(tmp_path):
    arguments = write_search(tmp_path, {GAIN_KEY: {"low": 0.0, "high": 10.0}}, trials=2)
    arguments += [SLOW_CALLBACK, "--checkpoint.every_seconds=0.5"]
    first_run, second_run = (tmp_path / f"out/trial-{number}" / TASK_DIRECTORY / "seed1" for number in (0, 1))

    process = start_command("tune", *arguments)
    wait_until(has_reached_step(first_run, 10), process)
    kill_process_tree(process)
    [killed_trial] = read_trials(tmp_path)

    process = start_command("tune", *arguments)
    wait_until(has_reached_step(second_run, 10), process)
    os.killpg(process.pid, signal.SIGINT)
    assert "Repeat the command" in process.communicate()[0] and process.returncode == 130
    interrupted_trial = read_trials(tmp_path)[1]

    run_command("tune", *arguments)
    assert [(trial["parameters"], trial["state"]) for trial in read_trials(tmp_path)] == [
        (killed_trial["parameters"], "finished"),
        (interrupted_trial["parameters"], "finished"),
    ]
    for run_directory in (first_run, second_run):
        [resume_step] = read_result(run_directory)["resumed_from"]
        assert 0 < resume_step < 40


@pytest.mark.parametrize("launcher", ["local", "slurm"])
def test_pruned_run_is_stopped_and_has_no_score(launcher, request, tmp_path):
    # Only a trial that follows a better one can be pruned, so the optimum must be sampled first.
    search = load_search(parse_command_line(write_search(tmp_path, {GAIN_KEY: [0, 1]})))
    choices = [3, 9] if sample_parameters(search, [], 0)[GAIN_KEY] == 0 else [9, 3]
    arguments = [*write_search(tmp_path, {GAIN_KEY: choices}, prune_min_trials=1), SLOW_CALLBACK]
    if launcher == "slurm":
        request.getfixturevalue("slurm_cluster")
        # A run must outlast several queries of the queue.
        arguments += ["--slurm.array_parallelism=1", "--steps=140", "--search.prune_after=0.05"]
    output = run_command("tune", *arguments)

    trials, results = read_trials(tmp_path), load_results(tmp_path / "out").set_index("variant")
    assert [trial["state"] for trial in trials] == ["finished", "pruned"] and "failed" not in output
    assert read_ranking(tmp_path)[0][GAIN_KEY] == "3"
    for trial in trials:
        row = results.loc[f"trial-{trial['number']}"]
        assert row["status"] == trial["state"] and row.isna()["score"] == (trial["state"] == "pruned")
    assert not list(tmp_path.rglob("checkpoint.ckpt"))
    run_command("report", tmp_path / "out", "--out", tmp_path / "report")
    assert "Pruned, and excluded" in (tmp_path / "report/report.html").read_text()
