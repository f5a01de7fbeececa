"""Selection of the OpenGL backend, in subprocesses because MuJoCo fixes it on import."""

import os
import subprocess
import sys
from functools import cache

import pytest

from datamodules.envs import rendering


def test_missing_renderer_error_names_the_packages_to_install():
    command = [sys.executable, "-m", "benchmarks.run", "--config", "configs/smoke.yaml", "--dry_run"]
    process = subprocess.run(command, env=os.environ | {"MUJOCO_GL": "off"}, capture_output=True, text=True)
    assert process.returncode == 2
    assert "apt-get install libegl1" in process.stderr
    assert len(process.stderr.splitlines()) == 1


GLOBAL_STATE_PROGRAM = """
import logging, os, sys, warnings
from contextlib import closing

import ale_py, cv2, gymnasium, lightning, torch  # their own imports set variables and warning filters


def get_global_state():
    return {
        *os.environ.items(), *warnings.filters, *gymnasium.registry, *logging.root.handlers,
        *(logging.getLogger("absl").filters if "absl" in sys.modules else []),
        ("sys.path", *sys.path), ("log level", logging.root.level), ("cv2 threads", cv2.getNumThreads()),
    }


def assert_global_state_is_unchanged():
    assert not (difference := get_global_state() ^ expected_state), difference


expected_state = get_global_state()
import callbacks, modules
from datamodules import DMCTask, GymTask, MuJoCoTask
from datamodules.envs import registry, rendering
from datamodules.envs.env_pool import EnvPool

task = DMCTask(registry.find_task("Cheetah Run")[1], image_size=16, shadows=False)
assert not {"mujoco", "dm_control"} & sys.modules.keys()
assert rendering.get_chosen_renderer_variables() == {}
assert_global_state_is_unchanged()

MuJoCoTask("hopper").make_env(training=True).close()  # imports mujoco before a backend is chosen
assert_global_state_is_unchanged()

torch.set_num_threads(2)
with closing(EnvPool(task, 4)) as env_pool:
    observations = env_pool.start_episodes({0: 7, 1: 7})  # episode 1 runs in the subprocess
assert observations[0].std() > 0 and (observations[0] == observations[1]).all()
assert_global_state_is_unchanged()

for task in MuJoCoTask("hopper"), GymTask("InvertedPendulum-v5"):
    with task.make_render_env() as env:
        env.reset(seed=0)
        assert env.render().std() > 0
    assert_global_state_is_unchanged()
"""


@pytest.fixture
def unset_renderer(monkeypatch):
    """Remove the renderer's variables and cached choice."""
    for name in rendering.RENDERER_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(rendering, "choose_renderer", cache(rendering.choose_renderer.__wrapped__))


@pytest.mark.parametrize("is_set_by_user", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_importing_listing_and_rendering_leave_global_state_unchanged(is_set_by_user):
    variables = {
        name: value for name, value in os.environ.items() if name not in rendering.RENDERER_VARIABLES
    }
    if is_set_by_user:
        variables["MUJOCO_GL"] = rendering.choose_renderer()
    command = [sys.executable, "-c", GLOBAL_STATE_PROGRAM]
    process = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "settotalmass" not in process.stderr


@pytest.mark.usefixtures("unset_renderer")
@pytest.mark.parametrize(
    ("requested", "expected_probes", "expected_backend"),
    [(None, ["egl", "osmesa"], "osmesa"), ("glfw", ["glfw"], "glfw"), ("egl", ["egl"], "off")],
)
def test_backend_is_probed_once_and_set_only_inside_the_block(
    requested, expected_probes, expected_backend, monkeypatch
):
    probes = []
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(rendering, "_can_render", lambda backend: probes.append(backend) or backend != "egl")
    if requested:
        monkeypatch.setenv("MUJOCO_GL", requested)
    expected_variables = dict(os.environ)
    with pytest.raises(KeyError), rendering.use_renderer():
        assert os.environ["MUJOCO_GL"] == expected_backend
        assert ("DISABLE_RENDER_THREAD_OFFLOADING" in os.environ) == (expected_backend == "osmesa")
        raise KeyError
    assert dict(os.environ) == expected_variables
    assert rendering.get_chosen_renderer_variables()["MUJOCO_GL"] == expected_backend
    assert probes == expected_probes
