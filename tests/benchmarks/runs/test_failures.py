"""A run that cannot succeed is rejected, or fails with a one-line cause."""

import errno

import pytest
import torch

from benchmarks import run, train
from benchmarks.config import hardware
from benchmarks.runs.failures import find_cause, format_cause
from callbacks import Evaluation
from datamodules.runtime.errors import UserError
from datamodules.runtime.files import open_atomic
from tests.helpers.faults import CUDA_ERROR
from tests.helpers.processes import SAC_RUN, SMALL_SAC, read_result


@pytest.mark.parametrize("command", [train, run])
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--steps=30", "steps=30 leaves no agent step after data.warmup=30"),
        ("--model.batch_size=1000000000000", "model.batch_size=1000000000000 needs at least"),
    ],
)
def test_run_without_updates_is_rejected(command, option, message, tmp_path):
    with pytest.raises(UserError, match=message):
        command.main([*SMALL_SAC, option, f"--out={tmp_path}/out"])
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--task=tests.helpers.faults:SystemExit-v0"], "raised SystemExit(0) at environment step 0"),
        (["--task=tests.helpers.faults:HugeAllocation-v0"], "Out of memory"),
        (["--task=tests.helpers.faults:CudaError-v0"], "CUDA error: out of memory"),
    ],
)
def test_failure_is_recorded_and_printed_as_one_line(options, message, tmp_path, capsys):
    assert train.main([*SMALL_SAC, *options, f"--out={tmp_path}"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    [run_directory] = tmp_path.glob("*/*/seed1")
    assert read_result(run_directory)["status"] == "failed"


def test_run_whose_episodes_are_shorter_than_a_sample_fails(tmp_path, capsys):
    model = "{batch_size: 4, window_batch_size: 4, filters: 4, hidden_dim: 8, dynamics_dim: 8, horizon: 6}"
    options = [
        "--method=playvirtual",
        "--task=tests.helpers.faults:ShortImage-v0",
        f"--model={model}",
        "--steps=64",
    ]
    options += ["--data.warmup=8", "--evaluation.episodes=1", "--logging.wandb=false", f"--out={tmp_path}"]
    assert train.main(options) == 1
    assert "0 updates in 64 steps: no episode has" in capsys.readouterr().err
    assert read_result(next(tmp_path.glob("*/*/seed1")))["status"] == "failed"


def test_non_finite_return_fails_the_run_with_valid_json(tmp_path, monkeypatch):
    def record_nan_return(self, trainer):
        return [float("nan")], {}

    monkeypatch.setattr(Evaluation, "_evaluate_policy", record_nan_return)
    assert train.main([*SMALL_SAC, f"--out={tmp_path}"]) == 1
    assert "non-finite return" in read_result(tmp_path / SAC_RUN)["error"]


def test_cause_skips_blank_and_advisory_lines():
    log_lines = f"Traceback (most recent call last):\n  File x\ntorch.AcceleratorError: {CUDA_ERROR}"
    assert find_cause(log_lines.splitlines()) == "torch.AcceleratorError: CUDA error: out of memory"
    assert format_cause(AssertionError()) == "AssertionError"


def test_failed_write_names_the_file_and_keeps_the_old_content(tmp_path):
    path = tmp_path / "weights.pt"
    path.write_text("old")
    (tmp_path / "weights.pt.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"weights\.pt") as exception_info, open_atomic(path) as file:
        torch.save(torch.zeros(100_000), file)
    assert exception_info.value.errno == errno.ENOSPC
    assert path.read_text() == "old"


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "2000000"}),
        ("0::/", {"memory.max": "2000000"}),
        ("3:cpu:/other\n2:memory:/docker/id", {"memory/memory.limit_in_bytes": "2000000"}),
    ],
)
def test_cgroup_limit_bounds_the_replay_buffer(membership, limits, tmp_path, monkeypatch):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": limits[name] for name in limits}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    read_limits = hardware.read_cgroup_memory_limits
    monkeypatch.setattr(hardware, "read_cgroup_memory_limits", lambda: read_limits(tmp_path))
    hardware.Hardware("cpu").check_capacity(2_000_000)
    with pytest.raises(UserError, match="replay buffer needs"):
        hardware.Hardware("cpu").check_capacity(2_000_001)
