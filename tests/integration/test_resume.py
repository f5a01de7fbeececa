"""Real processes resume exactly after signals, kills and write failures."""

import random
import resource
import shutil
import signal
import time

import pytest

from benchmarks import train
from benchmarks.config.lightning_cli import resolve_config
from benchmarks.config.presets import apply_presets
from benchmarks.runs.directory import RunDirectory
from tests.helpers.processes import (
    BREAKOUT,
    BREAKOUT_RUN,
    get_run_fingerprint,
    has_reached_step,
    kill_process_tree,
    read_result,
    run_command,
    start_command,
    wait_until,
)


def test_run_resumes_after_signals_a_write_failure_and_a_move(tmp_path):
    output_directory = tmp_path / "out"
    run_directory, arguments = (
        output_directory / BREAKOUT_RUN,
        [*BREAKOUT, "--out", output_directory, "--checkpoint.every_seconds=0.2"],
    )

    process = start_command("run", *arguments)
    wait_until(has_reached_step(run_directory, 80), process)
    process.terminate()
    assert "Repeat the command to resume" in process.communicate()[0]
    assert process.returncode == 128 + signal.SIGTERM

    config_path = run_directory / "config.yaml"
    assert train.main([f"--config={config_path}", f"--out={tmp_path}/uninterrupted"]) == 0

    checkpoint_bytes = (run_directory / "checkpoint.ckpt").read_bytes()
    output = run_command(
        "run",
        *arguments,
        expected_exit_code=1,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
    )
    assert "seed1: failed" in output and "checkpoint" in output
    assert read_result(run_directory)["status"] == "failed"
    assert (run_directory / "checkpoint.ckpt").read_bytes() == checkpoint_bytes

    process = start_command("train", "--config", config_path)
    wait_until(
        lambda: (
            has_reached_step(run_directory, 160)() and (run_directory / "checkpoint.ckpt.partial").exists()
        ),
        process,
    )
    kill_process_tree(process)

    moved_directory = shutil.move(output_directory, tmp_path / "moved") / BREAKOUT_RUN
    assert train.main([f"--config={moved_directory}/config.yaml"]) == 0
    assert get_run_fingerprint(moved_directory) == get_run_fingerprint(
        tmp_path / "uninterrupted" / BREAKOUT_RUN
    )
    assert len(read_result(moved_directory)["resumed_from"]) == 2
    assert not list(moved_directory.glob("checkpoint*"))


def test_stored_thread_count_overrides_the_requested_one(tmp_path):
    settings = resolve_config(apply_presets({"method": "sac", "task": "hopper", "threads": 1}))
    run_directory = RunDirectory(tmp_path)
    run_directory.write_config(settings)
    assert run_directory.validate_and_merge_config(settings | {"threads": 8}) == settings

    run_directory.config_path.write_text(
        run_directory.config_path.read_text().replace("threads: 1", "threads: 2")
    )
    assert run_directory.validate_and_merge_config(settings) == settings | {"threads": 2}


ARGUMENTS_BY_FAMILY = {
    "dmc": "--tasks cartpole-swingup --methods playvirtual --steps 1200 "
    "--env.image_size 32 --model.crop_size 28 --env.shadows false",
    "atari": "--tasks breakout --methods playvirtual --model.horizon 2 --steps 200 --env.max_steps 90",
    "mujoco": "--tasks hopper --methods bmpo --steps 400",
}


@pytest.mark.slow
@pytest.mark.parametrize("family", ARGUMENTS_BY_FAMILY)
def test_repeatedly_killed_run_equals_uninterrupted_run(family, tmp_path):
    arguments = ["--config=configs/smoke.yaml", "--logging.wandb=false", *ARGUMENTS_BY_FAMILY[family].split()]
    run_command("run", *arguments, "--out", tmp_path / "uninterrupted")
    [reference_directory] = tmp_path.glob("uninterrupted/*/*/seed1")
    run_directory = tmp_path / "out" / reference_directory.relative_to(tmp_path / "uninterrupted")
    arguments += ["--out", tmp_path / "out", "--checkpoint.every_seconds=0.05"]

    for budget_fraction, is_during_save in [(0.1, False), (0.3, True), (0.6, False), (0.8, True)]:
        process = start_command("run", *arguments)
        wait_until(
            has_reached_step(run_directory, budget_fraction * read_result(reference_directory)["env_steps"]),
            process,
        )
        if is_during_save:
            wait_until((run_directory / "checkpoint.ckpt.partial").exists, process)
        else:
            time.sleep(random.Random(budget_fraction).uniform(0, 0.1))
        kill_process_tree(process)
    run_command("run", *arguments)
    assert get_run_fingerprint(run_directory) == get_run_fingerprint(reference_directory)
    assert read_result(run_directory)["resumed_from"]
