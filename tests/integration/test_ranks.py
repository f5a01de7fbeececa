"""Data-parallel training of one run on several ranks, with the gloo backend."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from tests.helpers.processes import (
    BREAKOUT,
    BREAKOUT_RUN,
    SAC_RUN,
    SMALL_SAC,
    get_run_fingerprint,
    has_ended,
    has_reached_step,
    read_result,
    run_command,
    start_command,
    wait_until,
)
from tests.helpers.shared_runs import CASES, train_case

TWO_RANKS = [*BREAKOUT, "--trainer.devices=2", "--trainer.accelerator=cpu", "--checkpoint.every_seconds=1"]


def test_two_ranks_match_single_process_weights(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.helpers.shared_runs", tmp_path], check=True)
    for case in CASES:
        rank_zero_state, rank_one_state = (torch.load(tmp_path / f"{case}{rank}.pt") for rank in (0, 1))
        torch.testing.assert_close(rank_zero_state, rank_one_state, rtol=0, atol=0)
        single_process_state = train_case(case, seed=0)
        assert rank_zero_state["updates"] == single_process_state["updates"] > 10
        if case == "batch_norm":  # each rank normalizes over its own shard
            assert not torch.allclose(
                rank_zero_state["priority"], single_process_state["priority"], rtol=1e-6
            )
        else:
            torch.testing.assert_close(rank_zero_state, single_process_state, rtol=1e-9, atol=1e-9)


def find_rank_processes(launcher):
    """Return the training processes that descend from ``launcher``, in rank order."""
    return [
        process
        for process in psutil.Process(launcher.pid).children(recursive=True)
        if "benchmarks.train" in process.cmdline()
    ]


@pytest.mark.slow
def test_killed_rank_terminates_the_other_and_the_run_resumes_exactly(tmp_path):
    run_command("run", *TWO_RANKS, "--out", tmp_path / "uninterrupted")
    arguments, run_directory = [*TWO_RANKS, "--out", tmp_path / "out"], tmp_path / "out" / BREAKOUT_RUN

    for steps, killed_rank in [(80, 0), (120, 1)]:
        launcher = start_command("run", *arguments)
        wait_until(has_reached_step(run_directory, steps), launcher)
        ranks = find_rank_processes(launcher)
        ranks[killed_rank].kill()
        assert "seed1: failed" in launcher.communicate(timeout=120)[0] and launcher.returncode == 1
        wait_until(lambda ranks=ranks: all(map(has_ended, ranks)))

    launcher = start_command("run", *arguments)
    wait_until(has_reached_step(run_directory, 160), launcher)
    launcher.terminate()
    assert "seed1: stopped" in launcher.communicate()[0] and launcher.returncode == 128 + signal.SIGTERM

    run_command("run", *arguments, "--trainer.devices=1")  # a run keeps its stored world size
    assert get_run_fingerprint(run_directory) == get_run_fingerprint(
        tmp_path / "uninterrupted" / BREAKOUT_RUN
    )
    assert read_result(run_directory)["world_size"] == 2 and read_result(run_directory)["resumed_from"]


@pytest.mark.slow
def test_signal_to_all_ranks_while_rank_one_is_importing_saves_the_run(tmp_path):
    process = start_command(
        "train", *SMALL_SAC, "--trainer.devices=2", "--trainer.accelerator=cpu", "--out", tmp_path
    )
    wait_until((tmp_path / SAC_RUN / "config.yaml").exists, process)
    wait_until(lambda: find_rank_processes(process), process)
    time.sleep(1)  # between fork and exec, the child has rank 0's memory maps
    [rank_one] = find_rank_processes(process)
    wait_until(lambda: any("libtorch" in mapping.path for mapping in rank_one.memory_maps()), process)
    os.killpg(process.pid, signal.SIGTERM)
    output = process.communicate(timeout=300)[0]
    assert process.returncode == 128 + signal.SIGTERM, output
    assert (tmp_path / SAC_RUN / "checkpoint.ckpt").exists()
