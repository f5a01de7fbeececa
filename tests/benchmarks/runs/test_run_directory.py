"""The run directory stays consistent after signals, extensions, moves and rejected commands."""

import itertools
import json
import shutil
import signal
from pathlib import Path

import pytest

from benchmarks import run, train
from benchmarks.runs.directory import RunDirectory, read_planned_runs, record_planned_runs
from callbacks import evaluation
from datamodules.runtime.errors import UserError
from tests.helpers.faults import SIGNAL_INJECTOR
from tests.helpers.processes import SAC_RUN, SMALL_SAC, get_run_fingerprint, read_result, snapshot_directory

ARGUMENTS = [*SMALL_SAC, SIGNAL_INJECTOR]


@pytest.fixture
def run_directory(tmp_path):
    return tmp_path / SAC_RUN


@pytest.fixture
def call_train(tmp_path, monkeypatch):
    def call_main(*options, fault=""):
        monkeypatch.setenv("FAULT", fault)
        return train.main([*ARGUMENTS, f"--out={tmp_path}", *options])

    return call_main


@pytest.fixture(scope="module")
def expected_fingerprint(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("uninterrupted")
    assert train.main([*ARGUMENTS, f"--out={output_directory}"]) == 0
    return get_run_fingerprint(output_directory / SAC_RUN)


def test_signal_before_the_first_step_loses_no_evaluation(
    call_train, run_directory, expected_fingerprint, monkeypatch
):
    run_episodes = evaluation.Evaluation._evaluate_policy

    def run_episodes_after_signal(*arguments):
        signal.raise_signal(signal.SIGTERM)
        return run_episodes(*arguments)

    def stop_during_first_evaluation():
        with monkeypatch.context() as patch:
            patch.setattr(evaluation.Evaluation, "_evaluate_policy", run_episodes_after_signal)
            assert call_train() == 143

    stop_during_first_evaluation()
    assert (run_directory / "checkpoint.ckpt").exists()
    assert call_train(fault="on_fit_start:0:SIGINT") == 130
    assert call_train(fault="on_train_batch_start:40:SIGTERM") == 143
    stop_during_first_evaluation()  # the pending one, at step 40
    assert call_train() == 0
    assert get_run_fingerprint(run_directory) == expected_fingerprint


def test_keep_option_is_inherited_until_set_to_false(call_train, run_directory, expected_fingerprint):
    # The signal defers the final evaluation to a process that makes no step.
    assert call_train("--steps=40", "--checkpoint.keep=true", fault="on_train_batch_start:40:SIGTERM") == 143
    assert call_train("--steps=40") == 0
    assert call_train("--steps=60") == 0
    assert get_run_fingerprint(run_directory) == expected_fingerprint
    assert call_train("--steps=62", "--checkpoint.keep=false") == 0
    assert not (run_directory / "checkpoint.ckpt").exists()


def test_rejected_command_changes_no_file(call_train, run_directory, tmp_path):
    assert call_train(fault="on_train_batch_start:50:SIGTERM") == 143
    expected_snapshot = snapshot_directory(tmp_path)
    for command in (train, run):
        with pytest.raises(UserError, match="at 50 steps, past steps=40"):
            command.main([*ARGUMENTS, f"--out={tmp_path}", "--steps=40"])
    assert snapshot_directory(tmp_path) == expected_snapshot

    (run_directory / "checkpoint.ckpt").write_bytes(b"truncated")
    config = (run_directory / "config.yaml").read_text()
    with pytest.raises(UserError, match="corrupt"):
        call_train("--steps=80")
    assert (run_directory / "config.yaml").read_text() == config
    assert not (run_directory / "result.json").exists()


@pytest.mark.parametrize(("source", "target"), [("sac", "sac_first_try"), (SAC_RUN, "backup")])
def test_moved_run_resumes_in_its_new_directory(
    source, target, call_train, expected_fingerprint, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    assert call_train(fault="on_train_batch_start:45:SIGTERM") == 143
    shutil.move(source, target)
    [config_path] = Path(target).rglob("config.yaml")
    assert train.main([f"--config={config_path}"]) == 0
    assert read_result(config_path.parent)["resumed_from"] == [45]
    assert get_run_fingerprint(config_path.parent) == expected_fingerprint
    assert len(list(tmp_path.rglob("config.yaml"))) == 1


class SimulatedKill(BaseException):
    pass


def test_commit_can_be_killed_before_any_file_operation(tmp_path, monkeypatch):
    def commit_run(directory, steps):
        directory.write_config({"steps": steps, "checkpoint": {"keep": False}})
        directory.checkpoint_path.touch()
        directory.staging_directory.mkdir()
        (directory.staging_directory / "policy.pt").write_text(str(steps))
        directory.commit_result({"status": "finished", "env_steps": steps})

    def limit_operations(operation, counter, limit):
        def call_operation(*arguments, **options):
            if next(counter) >= limit:
                raise SimulatedKill
            return operation(*arguments, **options)

        return call_operation

    for limit in itertools.count():
        directory, counter = RunDirectory(tmp_path / str(limit)), itertools.count()
        commit_run(directory, 100)
        with monkeypatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, limit_operations(getattr(Path, name), counter, limit))
            try:
                commit_run(directory, 200)
                break
            except SimulatedKill:
                pass
        policy_path = directory.path / "policy.pt"
        assert not directory.read_result() or directory.read_result()["env_steps"] == int(
            policy_path.read_text()
        )
        directory.complete_commit()
        assert directory.read_result()["env_steps"] == int(policy_path.read_text())
        assert not directory.staging_directory.exists()
        assert not (directory.is_finished(200) and directory.checkpoint_path.exists())
    assert limit > 6


def test_planned_run_is_dropped_when_its_directory_is_deleted(tmp_path):
    first_directory, second_directory = (RunDirectory(tmp_path / f"sac/hopper/seed{seed}") for seed in (1, 2))
    record_planned_runs(tmp_path, {first_directory: 100, second_directory: 100})
    assert read_planned_runs(tmp_path) == {first_directory.path: 100, second_directory.path: 100}
    shutil.rmtree(second_directory.path)
    assert read_planned_runs(tmp_path) == {first_directory.path: 100}
    record_planned_runs(tmp_path, {first_directory: 200})
    assert json.loads((tmp_path / "planned.json").read_text()) == {"sac/hopper/seed1": 200}


def test_non_finite_number_is_written_as_null(tmp_path):
    RunDirectory(tmp_path).write_result({"score": float("nan"), "returns": [1.5, float("-inf")]})
    assert read_result(tmp_path) == {"format": 1, "score": None, "returns": [1.5, None]}
