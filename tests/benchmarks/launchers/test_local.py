"""The local launcher: worker count, start times, MPS and the reported causes of failures."""

import os
import subprocess
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from benchmarks.launchers import local
from benchmarks.launchers.jobs import Run
from benchmarks.launchers.local import LocalLauncher
from benchmarks.runs.directory import RunDirectory
from tests.helpers.processes import SAC_RUN, SMALL_SAC, read_result, run_command


@pytest.fixture
def start_times(monkeypatch):
    """Replace the clock, and replace each job by one that fails immediately. Return the start times."""
    clock, start_times = SimpleNamespace(now=0), []

    def advance_clock(seconds):
        clock.now += 0.5

    def start_job(run, *_):
        start_times.append(clock.now)
        process = SimpleNamespace(poll=lambda: 1, returncode=1)
        return SimpleNamespace(run=run, process=process, collect_cause=str, read_log_lines=list)

    monkeypatch.setattr(local, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=advance_clock))
    monkeypatch.setattr(local, "Job", start_job)
    return start_times


def make_runs(output_directory, run_count, accelerator, devices=1):
    settings = {"steps": 1, "trainer": {"accelerator": accelerator, "devices": devices}}
    return [Run(settings, RunDirectory(output_directory / str(seed))) for seed in range(run_count)]


@pytest.mark.parametrize(("accelerator", "expected_times"), [("cuda", [0, 2, 4]), ("cpu", [0, 0, 0])])
def test_gpu_workers_start_two_seconds_apart(accelerator, expected_times, start_times, tmp_path):
    launcher, runs = LocalLauncher(3), make_runs(tmp_path, 3, accelerator)
    launcher.launch_runs(runs)
    assert start_times == expected_times
    assert launcher.failed_runs == runs


@pytest.mark.parametrize(
    ("workers", "run_count", "expected_counts"),
    [(2, 9, (2, 2)), (4, 3, (3, 3)), ("auto", 9, (1, 5)), ("auto", 3, (1, 3))],
)
def test_concurrency_is_limited_by_workers_and_run_count(workers, run_count, expected_counts, monkeypatch):
    monkeypatch.setattr(local, "choose_worker_count", lambda runs: 5)
    launcher = LocalLauncher(workers)
    counts = launcher.count_local_workers(run_count), launcher.resolve_concurrency([], run_count)
    assert counts == expected_counts


@pytest.mark.usefixtures("start_times")
@pytest.mark.parametrize(
    ("workers", "run_options", "expected_daemon_count"),
    [
        ("auto", (2, "cuda"), 1),
        (2, (2, "cuda"), 0),
        ("auto", (1, "cuda"), 0),
        ("auto", (2, "cpu"), 0),
        ("auto", (2, "cuda", 2), 0),
    ],
)
def test_mps_starts_only_for_several_single_gpu_runs_with_auto_workers(
    workers, run_options, expected_daemon_count, tmp_path, monkeypatch
):
    daemons = []
    monkeypatch.setattr(local, "run_mps_daemon", lambda: nullcontext(daemons.append("mps")))
    LocalLauncher(workers).launch_runs(make_runs(tmp_path, *run_options))
    assert len(daemons) == expected_daemon_count


@pytest.mark.slow
def test_launcher_prints_each_cause_and_starts_the_remaining_runs(tmp_path):
    tasks = [f"tests.helpers.faults:{name}-v0" for name in ("SystemExit", "ImmediateExit", "CudaError")]
    output = run_command(
        "run",
        *SMALL_SAC,
        f"--task=[{', '.join(tasks)}, Pendulum-v1]",
        "--out",
        tmp_path,
        expected_exit_code=1,
    )
    causes = [line.partition(": failed: ")[2] for line in output.splitlines() if ": failed: " in line]
    for cause, expected in zip(causes, ["SystemExit(0)", "exited with code 0", "CUDA error"], strict=True):
        assert expected in cause
    assert read_result(tmp_path / SAC_RUN)["status"] == "finished"


@pytest.mark.slow
def test_launcher_names_the_cause_and_path_on_a_full_disk(tmp_path):
    mount_command = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", tmp_path]
    if subprocess.run(mount_command, capture_output=True).returncode:
        pytest.skip("needs permission to mount a tmpfs")
    try:
        arguments = [*SMALL_SAC, "--checkpoint.keep=true", "--out", tmp_path]
        run_command("run", *arguments)
        (tmp_path / SAC_RUN / "train.log").write_bytes(b"")  # frees the page that an error message could use
        stored_files = {
            name: (tmp_path / SAC_RUN / name).read_bytes() for name in ("result.json", "policy.pt")
        }
        filler_path = tmp_path / "filler"
        (tmp_path / "planned.json").write_text(f'{{"{SAC_RUN}": 80}}')
        filesystem_stats = os.statvfs(tmp_path)
        filler_path.write_bytes(bytes(filesystem_stats.f_bavail * filesystem_stats.f_frsize))

        output = run_command("run", *arguments, "--steps=80", expected_exit_code=1)
        assert f"failed: [Errno 28] No space left on device: '{tmp_path / SAC_RUN}" in output
        assert stored_files == {name: (tmp_path / SAC_RUN / name).read_bytes() for name in stored_files}
        filler_path.unlink()
        run_command("run", *arguments, "--steps=80")
    finally:
        subprocess.run(["umount", tmp_path], check=True)
