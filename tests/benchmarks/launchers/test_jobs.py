"""The GPUs and the render device of a job."""

import subprocess
import sys

import pytest
import torch

from benchmarks.launchers import jobs
from datamodules.envs import rendering


def test_gpus_are_assigned_round_robin_and_the_first_one_renders(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(jobs, "get_egl_device", {"GPU-b": "0"}.get)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-a, GPU-b,GPU-c")
    assert [jobs.get_slot_gpus(slot, 1) for slot in range(4)] == [["GPU-a"], ["GPU-b"], ["GPU-c"], ["GPU-a"]]
    assert jobs.get_slot_gpus(1, 2) == ["GPU-c", "GPU-a"]
    variables = jobs.make_process_environment(1, ["GPU-b", "GPU-c"])
    assert (variables["CUDA_VISIBLE_DEVICES"], variables["MUJOCO_EGL_DEVICE_ID"]) == ("GPU-b,GPU-c", "0")


def test_egl_device_query_runs_on_real_egl():
    if rendering.choose_renderer() != "egl":
        pytest.skip("needs EGL")
    process = subprocess.run(
        [sys.executable, "-c", rendering.FIND_EGL_DEVICE], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert bool(process.stdout) == torch.cuda.is_available()
