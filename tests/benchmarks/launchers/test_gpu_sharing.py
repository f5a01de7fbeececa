"""The number of workers that share a machine, and the MPS daemon."""

import os
from types import SimpleNamespace

import pytest
import torch

from benchmarks import run
from benchmarks.config.hardware import Hardware
from benchmarks.config.lightning_cli import validate_configs
from benchmarks.config.presets import apply_presets
from benchmarks.launchers.gpu_sharing import MPS_CONTROL, choose_worker_count, run_mps_daemon


@pytest.mark.parametrize(
    ("task", "gpu_gigabytes", "gpu_count", "core_count", "expected"),
    [
        ("cheetah-run", 80, 1, 64, 8),
        ("cheetah-run", 80, 2, 64, 16),
        ("cheetah-run", 80, 1, 6, 3),
        ("cheetah-run", 24, 1, 64, 2),
        ("cheetah-run", 8, 1, 64, 1),
        ("hopper", 12, 1, 64, 5),
        ("hopper", 0, 0, 4, 4),
    ],
)
def test_worker_count_fits_memory_and_cores(
    task, gpu_gigabytes, gpu_count, core_count, expected, monkeypatch
):
    config = {"task": task, "steps": 500_000} if task == "cheetah-run" else {"task": task, "method": "sac"}
    runs = validate_configs([apply_presets(config)], workers=None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu_count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpu_count)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gpu_gigabytes * 1e9)
    )
    monkeypatch.setattr(torch, "get_num_threads", lambda: core_count)
    monkeypatch.setattr(Hardware, "get_memory_bytes", lambda _: 128e9)
    assert choose_worker_count(runs) == expected


def test_dry_run_resolves_automatic_workers(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    options = ["--tasks=pendulum", "--methods=sac", "--seeds=[1,2,3]", "--workers=auto", "--dry_run"]
    assert run.main([*options, f"--out={tmp_path}"]) == 0
    assert "With 2 at once" in capsys.readouterr().out


def test_mps_daemon_gets_a_private_directory_and_is_stopped_after_an_error(tmp_path, monkeypatch):
    control, log = tmp_path / MPS_CONTROL, tmp_path / "log"
    control.write_text(f'#!/bin/sh\necho "$1$(cat) $CUDA_MPS_PIPE_DIRECTORY" >> {log}\n')
    control.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(KeyboardInterrupt), run_mps_daemon() as has_started:
        pipe_directory = os.environ["CUDA_MPS_PIPE_DIRECTORY"]
        raise KeyboardInterrupt
    assert has_started and "CUDA_MPS_PIPE_DIRECTORY" not in os.environ
    assert log.read_text().splitlines() == [f"-d {pipe_directory}", f"quit {pipe_directory}"]
