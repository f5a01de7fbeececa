"""A suite on a real one-node Slurm, from Debian's slurm-wlm and munge, on loopback. It needs root."""

import pytest

from benchmarks.launchers.slurm import SlurmLauncher, parse_time_limit
from datamodules.runtime.errors import UserError
from tests.helpers.faults import SLOW_CALLBACK
from tests.helpers.processes import (
    SAC_RUN,
    SMALL_SAC,
    get_run_fingerprint,
    has_reached_step,
    read_result,
    run_command,
    start_command,
    wait_until,
)
from tests.helpers.slurm import run_slurm_command


def read_job_id(run_directory):
    path = run_directory / "slurm_job"
    return path.read_text() if path.exists() else None


@pytest.mark.parametrize(
    ("value", "expected_seconds"),
    [
        (90, 5400),
        ("2:30", 150),
        ("4:00:30", 14430),
        ("2-3", 183600),
        ("1-0:30", 88200),
        ("0-00:03:00", 180),
        (0, float("inf")),
        ("UNLIMITED", float("inf")),
    ],
)
def test_time_limit_is_parsed_in_every_sbatch_format(value, expected_seconds):
    assert parse_time_limit(value) == expected_seconds


@pytest.mark.parametrize(
    "parameters",
    [
        {"time": "4h"},
        {"time": 1.5},
        {"time": 2, "signal_delay_s": 120},
        {"signal_delay_s": "2m"},
        {"array_parallelism": 0},
        {"setup": "module load cuda"},
        {"additional_parameters": "requeue"},
    ],
)
def test_invalid_slurm_parameter_is_rejected(parameters, tmp_path):
    with pytest.raises(UserError, match=f"slurm.{next(iter(parameters))}"):
        SlurmLauncher(parameters, tmp_path)


@pytest.mark.slow
def test_job_is_requeued_at_its_time_limit_and_equals_an_uninterrupted_run(slurm_cluster, tmp_path):
    arguments = [*SMALL_SAC, "--steps=400"]
    run_command("train", *arguments, "--out", tmp_path / "uninterrupted")

    # The callback makes the run exceed the time limit. The second task fails.
    arguments += [
        SLOW_CALLBACK,
        "--task=[Pendulum-v1,tests.helpers.faults:SystemExit-v0]",
        "--slurm.time=0-00:02:00",
        f"--out={tmp_path}/out",
    ]
    run_directory = tmp_path / "out" / SAC_RUN
    assert (
        "invalid partition"
        in run_command("run", *arguments, "--slurm.partition=none", expected_exit_code=2).lower()
    )
    assert not (tmp_path / "out").exists()

    launcher = start_command("run", *arguments)
    wait_until(has_reached_step(run_directory, 40), launcher)
    launcher.terminate()
    assert "Submitted 2 run(s)" in launcher.communicate()[0]
    job_id = read_job_id(run_directory)

    output = run_command("run", *arguments, expected_exit_code=1)
    assert "failed: The environment or a callback raised SystemExit(0)" in output
    assert "seed1: scored" in output
    assert read_job_id(run_directory) == job_id
    assert read_result(run_directory)["resumed_from"]
    assert get_run_fingerprint(run_directory) == get_run_fingerprint(tmp_path / "uninterrupted" / SAC_RUN)


@pytest.mark.slow
@pytest.mark.parametrize("phase", ["start-up", "training"])
def test_job_that_is_preempted_with_a_grace_time_is_requeued(phase, slurm_cluster, tmp_path):
    launcher = start_command(
        "run", *SMALL_SAC, "--steps=100", SLOW_CALLBACK, "--slurm=true", "--out", tmp_path
    )
    run_directory = tmp_path / SAC_RUN
    if phase == "training":
        wait_until(has_reached_step(run_directory, 20), launcher)
    else:
        wait_until(lambda: any(tmp_path.glob(".slurm/*_log.out")), launcher)
        wait_until(lambda: ".0" in run_slurm_command("squeue", "--steps", "--format=%i"), launcher)
    run_slurm_command(
        "sbatch", "--partition=urgent", "--cpus-per-task=4", "--output=/dev/null", "--wrap=true"
    )

    output = launcher.communicate(timeout=600)[0]
    assert launcher.returncode == 0, output
    assert "Restarts=1" in run_slurm_command("scontrol", "show", "job", read_job_id(run_directory))
    assert phase == "start-up" or len(read_result(run_directory)["resumed_from"]) == 1


@pytest.mark.slow
def test_canceled_job_saves_and_is_not_requeued(slurm_cluster, tmp_path):
    launcher = start_command(
        "run", *SMALL_SAC, "--steps=400", SLOW_CALLBACK, "--slurm=true", "--out", tmp_path
    )
    run_directory = tmp_path / SAC_RUN
    wait_until(has_reached_step(run_directory, 20), launcher)
    run_slurm_command("scancel", read_job_id(run_directory))
    assert "seed1: failed" in launcher.communicate(timeout=120)[0]
    assert "JobState=CANCELLED" in run_slurm_command("scontrol", "show", "job", read_job_id(run_directory))
    assert (run_directory / "checkpoint.ckpt").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("parallelism", "expected_dependent_count"), [(256, 0), (2, 1)])
def test_suite_larger_than_max_array_size_is_queued(
    parallelism, expected_dependent_count, slurm_cluster, tmp_path
):
    launcher = start_command(
        "run",
        "--config=configs/comparisons/atari100k.yaml",
        "--methods=[der,otr,curl,drq,drq_eps,spr,playvirtual]",
        "--logging.wandb=false",
        f"--slurm={{partition: paused, array_parallelism: {parallelism}}}",
        f"--out={tmp_path}",
    )
    submissions = filter(lambda line: line.startswith("Submitted"), launcher.stdout)
    assert [next(submissions).split()[1] for _ in range(3)] == ["910"] * 3
    launcher.terminate()
    launcher.communicate()

    queued_ids = run_slurm_command("squeue", "--noheader", "--array", "--format=%i").split()
    assert len(queued_ids) == 2730
    assert sorted(map(read_job_id, tmp_path.glob("*/*/seed*"))) == sorted(queued_ids)
    arrays = [line.split() for line in run_slurm_command("squeue", "-h", "--format=%K %E").splitlines()]
    throttles = [int(tasks.partition("%")[2]) for tasks, dependency in arrays if dependency == "(null)"]
    assert (sum(throttles), len(arrays) - len(throttles)) == (parallelism, expected_dependent_count)
