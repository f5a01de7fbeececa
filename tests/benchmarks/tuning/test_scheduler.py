"""Searches with real runs, which train in the test's process."""

import json
import shlex

import pytest
from filelock import FileLock

from benchmarks import tune
from benchmarks.config.command_line import parse_command_line
from benchmarks.config.lightning_cli import validate_configs
from benchmarks.runs.directory import RunDirectory
from benchmarks.tuning.scheduler import MAX_INITIAL_FAILURES, Scheduler
from benchmarks.tuning.search import load_search
from datamodules.runtime.errors import UserError
from tests.helpers.processes import snapshot_directory
from tests.helpers.searches import (
    GAIN_KEY,
    SCALED_TASK,
    TASK,
    InProcessLauncher,
    read_ranking,
    read_trials,
    write_search,
)
from tests.helpers.suites import load_suite_arguments


@pytest.fixture(autouse=True)
def train_in_process(monkeypatch):
    monkeypatch.setattr("benchmarks.tuning.launchers.make_search_launcher", lambda _: InProcessLauncher())


def test_search_is_extended_but_never_changed(tmp_path):
    arguments = write_search(tmp_path, {GAIN_KEY: {"low": 0.0, "high": 10.0}}, trials=1)
    assert tune.main(arguments) == 0
    snapshot = snapshot_directory(tmp_path / "out/trial-0")
    for argument in (f"--search.space.{GAIN_KEY}.high=9.0", "--seeds=2", "--model.tau=0.5", "--steps=50"):
        with pytest.raises(UserError, match=r"contains a different search \(.*stored"):
            tune.main([*arguments, argument])
    with FileLock(tmp_path / "out/.search.lock"), pytest.raises(UserError, match="Another process"):
        tune.main(arguments)

    assert tune.main([*arguments, "--search.trials=2", "--logging.every=10"]) == 0
    assert [trial["state"] for trial in read_trials(tmp_path)] == ["finished", "finished"]
    assert snapshot_directory(tmp_path / "out/trial-0") == snapshot
    foreign_record = read_trials(tmp_path)[0] | {"parameters": {GAIN_KEY: {"class_path": "other.Class"}}}
    for text in ("[]", json.dumps(foreign_record)):
        (tmp_path / "out/trial-0/trial.json").write_text(text)
        with pytest.raises(UserError, match=r"trial\.json is corrupt"):
            tune.main(arguments)


def test_printed_command_trains_the_best_trial_on_unused_seeds(tmp_path, capsys):
    only_section = f"only: {{'{SCALED_TASK}': {{model.tau: 0.5}}}}\nseeds: [2]"
    arguments = write_search(tmp_path, {GAIN_KEY: [3, 7]}, only_section)
    assert tune.main([*arguments, f"--tasks=['{TASK}','{SCALED_TASK}']"]) == 0
    best_row, other_row = read_ranking(tmp_path)
    assert (best_row[GAIN_KEY], float(best_row["score"])) == ("3", pytest.approx(1))
    assert float(other_row[f"return/{SCALED_TASK}"]) == pytest.approx(-16_000, abs=1)

    program, command, *options = shlex.split(capsys.readouterr().out.splitlines()[-1])
    suite = load_suite_arguments(*options)
    assert (program, command, suite.seeds) == ("roundtrip", "run", [3, 4, 5, 6, 7])
    assert not suite.output_directory.is_relative_to(tmp_path / "out")
    assert len(suite.run_configs) == 2
    for run in validate_configs(suite.run_configs):
        settings = run.settings | {"variant": f"trial-{best_row['trial']}", "seed": 2}
        assert RunDirectory.from_settings(tmp_path / "out", settings).read_config() == settings


def test_invalid_and_failing_trials_do_not_stop_the_search(tmp_path):
    # Each batch size and each device count is valid, but 3 samples cannot be split between 2 ranks.
    arguments = write_search(tmp_path, {"model.batch_size": [3, 4], "trainer.devices": [1, 2]})
    search = load_search(parse_command_line(arguments))
    scheduler = Scheduler(search, 4, True, cancel_run=lambda run: None)
    assert len(scheduler.poll_new_runs()) == 3
    [invalid_trial] = [trial for trial in read_trials(tmp_path) if trial["state"] == "failed"]
    assert invalid_trial["parameters"] == {"model.batch_size": 3, "trainer.devices": 2}
    assert "batch_size" in invalid_trial["cause"]

    (directory := tmp_path / "failing").mkdir()
    assert tune.main(write_search(directory, {GAIN_KEY: [1, 9]}, "env.options.max_gain: 5")) == 0
    assert [(row[GAIN_KEY], row["state"], row["cause"]) for row in read_ranking(directory)] == [
        ("1", "finished", ""),
        ("9", "failed", "The gain is unstable."),
    ]


def test_search_in_which_every_trial_fails_stops_early(tmp_path, capsys):
    arguments = write_search(tmp_path, {GAIN_KEY: {"low": 6.0, "high": 9.0}}, "env.options.max_gain: 5")
    assert tune.main(arguments) == 1
    assert len(read_trials(tmp_path)) == MAX_INITIAL_FAILURES
    assert "every trial failed, most often like trial-0: The gain is unstable." in capsys.readouterr().err


def test_idle_worker_gets_the_next_trial_and_a_killed_run_is_retried_once(tmp_path):
    search = load_search(parse_command_line(write_search(tmp_path, {GAIN_KEY: [1, 2]}, "seeds: [1, 2]")))
    canceled_runs = []
    scheduler = Scheduler(search, 3, True, canceled_runs.append)
    runs = scheduler.poll_new_runs()
    assert [(run.settings["variant"], run.settings["seed"]) for run in runs] == [
        ("trial-0", 1),
        ("trial-0", 2),
        ("trial-1", 1),
    ]
    assert scheduler.poll_new_runs() == []
    scheduler.record_failure(runs[0], "killed by SIGKILL")
    assert scheduler.poll_new_runs() == runs[:1]
    scheduler.record_failure(runs[0], "killed by SIGKILL")
    assert canceled_runs == runs[:2] and read_trials(tmp_path)[0]["cause"] == "killed by SIGKILL"

    resumed_scheduler = Scheduler(search, 3, True, canceled_runs.append)
    resumed_scheduler.resume_trials(retry_failed=True)
    assert resumed_scheduler.poll_new_runs() == runs
