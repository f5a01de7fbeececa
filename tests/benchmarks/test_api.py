"""The Python API, which trains in child processes."""

import gc
import os
import random
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

from benchmarks.api import RunError, UserError, load_curves, load_results, run_suite, run_training
from benchmarks.config.command_line import parse_command_line
from benchmarks.config.python_options import format_arguments
from tests.helpers.processes import has_reached_step, read_result, snapshot_directory, wait_until
from tests.helpers.searches import SUITE, TASK, TASK_DIRECTORY, ParabolaEnv
from tests.helpers.toys import SleepCallback


@pytest.fixture
def suite_path(tmp_path):
    (tmp_path / "suite.yaml").write_text(SUITE)
    return tmp_path / "suite.yaml"


def get_global_state():
    return [
        dict(os.environ),
        list(sys.path),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)],
        torch.get_num_threads(),
        gc.get_freeze_count(),
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    ]


def test_training_in_a_thread_returns_its_result_and_changes_no_global_state(suite_path, tmp_path, capsys):
    initial_state = get_global_state()
    options = {"config": suite_path, "out": tmp_path, "seed": np.int64(4), "env": {"options": {"gain": 5}}}
    with ThreadPoolExecutor() as executor:
        results = executor.submit(run_training, "sac", TASK, variant="mine", **options).result()
    curves = load_curves(results)
    assert get_global_state() == initial_state

    [row] = results.to_dict("records")
    assert (row["method"], row["variant"], row["seed"], row["status"]) == ("sac", "mine", 4, "finished")
    assert row["score"] == read_result(Path(row["path"]))["score"] == pytest.approx(-4, abs=1e-3)
    assert "seed4: scored -4.0" in capsys.readouterr().out
    evaluations = curves.dropna(subset="eval/return")
    assert list(evaluations["env_steps"]) == [0, 10, 20, 30, 40] and set(curves["variant"]) == {"mine"}
    assert evaluations["eval/return"].iloc[-1] == pytest.approx(row["score"])
    assert load_results(str(tmp_path)).equals(results) and load_curves([tmp_path]).equals(curves)


def test_python_values_survive_the_command_line():
    options = {"model": {"strides": (2, 1), "rate": np.float32(0.5), "tau": 1e-5}, "seeds": range(2)}
    options |= {"env.options.mode": "1e3", "agent": SleepCallback, "out": Path("1.10"), "config": None}
    assert parse_command_line(format_arguments(options)).options == {
        "model": {"strides": [2, 1], "rate": 0.5, "tau": 1e-5},
        "seeds": [0, 1],
        "env": {"options": {"mode": "1e3"}},
        "agent": "tests.helpers.toys.SleepCallback",
        "out": "1.10",
    }


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"agent": type("NotebookAgent", (), {"__module__": "__main__"})}, "%%writefile"),
        ({"model": {"objectives": {"mine": {"class_path": "__main__.Loss"}}}}, "%%writefile"),
        ({"env": {"termination_rule": lambda states: states}}, "env.termination_rule=.* in a function"),
        ({"trainer": {"callbacks": [SleepCallback()]}}, "not an instance of SleepCallback"),
        ({"config": {"steps": 5}}, "config must be a path"),
    ],
)
def test_value_that_a_training_process_cannot_rebuild_is_rejected(options, expected_message, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        run_training("sac", TASK, out=tmp_path, **options)


@pytest.mark.slow
def test_invalid_option_raises_user_error(suite_path, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"Did you mean 'model\.tau'"):
        run_suite(suite_path, out=tmp_path / "out", model={"tua": 0.1})
    with pytest.raises(UserError, match="Use run_suite"):
        run_training(config=suite_path, out=tmp_path / "out", seed=[1, 2])
    monkeypatch.setitem(gym.registry, "Local-v0", gym.envs.registration.EnvSpec("Local-v0", ParabolaEnv))
    with pytest.raises(UserError, match="my_module:Local-v0"):
        run_training("sac", "Local-v0", out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_failed_run_raises_its_cause_after_the_others_have_finished(suite_path, tmp_path, capsys):
    options = {"grid": {"env.options.gain": [9, 1]}, "env": {"options": {"max_gain": 5}}}
    with pytest.raises(RunError, match=r"1 of 2 runs failed:\nsac-gain=9/.*The gain is unstable"):
        run_suite(suite_path, out=tmp_path / "out", verbose=False, **options)
    assert list(load_results(tmp_path / "out")["status"]) == ["finished", "failed"]
    assert (tmp_path / "out/report/report.html").exists() and not capsys.readouterr().out


@pytest.mark.slow
def test_keyboard_interrupt_saves_a_checkpoint_from_which_the_next_call_resumes(suite_path, tmp_path):
    options = {
        "config": suite_path,
        "out": tmp_path,
        "trainer": {"callbacks": [{"class_path": SleepCallback}]},
    }
    run_directory = tmp_path / "sac" / TASK_DIRECTORY / "seed1"

    def interrupt_main_thread():
        wait_until(has_reached_step(run_directory, 5))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt_main_thread, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        run_training(**options)
    assert (run_directory / "checkpoint.ckpt").exists()

    results = run_training(**options)
    assert read_result(run_directory)["resumed_from"][0] >= 5
    snapshot = snapshot_directory(run_directory)
    assert run_training(**options).equals(results) and snapshot_directory(run_directory) == snapshot
