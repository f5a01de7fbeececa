"""SIGTERM and SIGKILL at seeded random times between process start and exit, extensions included."""

import multiprocessing
import os
import random
import signal
import sys
import time
from contextlib import suppress

import pytest
import torch

from benchmarks import train
from benchmarks.runs.directory import RunDirectory
from callbacks.checkpoints import read_checkpoint_step, verify_checkpoint
from tests.helpers.processes import (
    SAC_RUN,
    SMALL_SAC,
    get_run_fingerprint,
    read_metrics,
    read_result,
    wait_until,
)

BUDGETS = (40, 80)
MAX_SIGNALS_PER_BUDGET = 4


def call_train_main(arguments):
    sys.exit(train.main(arguments))


def exec_train_command(arguments):
    os.execv(sys.executable, [sys.executable, "-m", "benchmarks.train", *arguments])


def start_process(target, output_directory, steps):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "benchmarks.runs.training", "torch._dynamo"])
    options = [f"--steps={steps}", "--checkpoint.every_seconds=0.1", f"--out={output_directory}"]
    if steps == BUDGETS[0]:
        options.append("--checkpoint.keep=true")
    process = context.Process(target=target, args=[[*SMALL_SAC, *options]])
    process.start()
    return process


def get_config_mtime(run_directory):
    path = run_directory / "config.yaml"
    return path.stat().st_mtime_ns if path.exists() else None


def wait_for_training(process, run_directory, previous_config_mtime):
    wait_until(lambda: not process.is_alive() or get_config_mtime(run_directory) != previous_config_mtime)


def assert_consistent(run_directory, expected_policies):
    directory = RunDirectory(run_directory)
    if directory.checkpoint_path.exists():
        verify_checkpoint(directory.checkpoint_path)
        assert read_checkpoint_step(directory.checkpoint_path) <= directory.read_config()["steps"]
    if (run_directory / "result.json").exists():
        result, policy = (
            read_result(run_directory),
            torch.load(run_directory / "policy.pt", weights_only=True),
        )
        assert result["status"] == "finished" and directory.checkpoint_path.exists()
        assert policy["settings"]["steps"] == result["env_steps"]
        torch.testing.assert_close(policy["weights"], expected_policies[result["env_steps"]], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "seed_count"), [(exec_train_command, 2), (call_train_main, 12)])
def test_interrupted_run_is_consistent_and_equals_an_uninterrupted_run(target, seed_count, tmp_path):
    """Only ``exec_train_command`` includes the slow interpreter start-up, so it has fewer seeds."""
    reference_directory, expected_policies, expected_fingerprints = tmp_path / "reference" / SAC_RUN, {}, {}
    for steps in BUDGETS:
        config_mtime = get_config_mtime(reference_directory)
        process, start_time = start_process(target, tmp_path / "reference", steps), time.monotonic()
        wait_for_training(process, reference_directory, config_mtime)
        start_up_seconds = time.monotonic() - start_time
        process.join()
        training_seconds = time.monotonic() - start_time - start_up_seconds
        expected_policies[steps] = torch.load(reference_directory / "policy.pt", weights_only=True)["weights"]
        expected_fingerprints[steps] = get_run_fingerprint(reference_directory)

    for seed in range(seed_count):
        rng, run_directory = random.Random(seed), tmp_path / str(seed) / SAC_RUN
        for steps in BUDGETS:
            for _ in range(MAX_SIGNALS_PER_BUDGET):
                signal_number = rng.choice([signal.SIGTERM, signal.SIGKILL])
                config_mtime = get_config_mtime(run_directory)
                process = start_process(target, tmp_path / str(seed), steps)
                if rng.random() < 0.25:
                    process.join(rng.uniform(0, start_up_seconds))
                else:
                    wait_for_training(process, run_directory, config_mtime)
                    process.join(rng.uniform(0, training_seconds))
                has_started_training = get_config_mtime(run_directory) != config_mtime
                if process.is_alive():
                    with suppress(ProcessLookupError):
                        os.kill(process.pid, signal_number)
                process.join()

                assert_consistent(run_directory, expected_policies)
                if RunDirectory(run_directory).is_finished(steps):
                    assert process.exitcode in (0, 143, -signal_number)
                    break
                if signal_number == signal.SIGTERM and has_started_training:
                    assert process.exitcode == 143
                    saved_step = read_checkpoint_step(run_directory / "checkpoint.ckpt")
                    assert all(int(row["env_steps"]) <= saved_step for row in read_metrics(run_directory))
                else:  # until the interpreter has started, SIGTERM has its default action
                    assert process.exitcode in (143, -signal_number)
            process = start_process(target, tmp_path / str(seed), steps)
            process.join()
            assert process.exitcode == 0
            assert get_run_fingerprint(run_directory) == expected_fingerprints[steps]
            assert not {path.name for path in run_directory.iterdir()} - {
                path.name for path in reference_directory.iterdir()
            }
