"""Selects an OpenGL backend for MuJoCo, and applies it without a lasting change to ``os.environ``."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import gymnasium as gym

from datamodules.runtime.errors import UserError

RENDER_ONE_FRAME = (
    "import mujoco; mujoco.Renderer(mujoco.MjModel.from_xml_string('<mujoco/>'), 8, 8).render()"
)
FIND_EGL_DEVICE = """
from ctypes import CFUNCTYPE, byref, c_int, c_ssize_t, c_uint, c_void_p
from mujoco.egl import egl_ext as egl

EGL_CUDA_DEVICE_NV = 0x323A
query = CFUNCTYPE(c_uint, c_void_p, c_int, c_void_p)(egl.eglGetProcAddress("eglQueryDeviceAttribEXT"))
for index, device in enumerate(egl.eglQueryDevicesEXT()):
    if query(device, EGL_CUDA_DEVICE_NV, byref(ordinal := c_ssize_t(-1))) and ordinal.value == 0:
        print(index)
"""
INSTALL_HINT = "On Debian or Ubuntu: sudo apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri"

RENDERER_VARIABLES = ("MUJOCO_GL", "PYOPENGL_PLATFORM", "DISABLE_RENDER_THREAD_OFFLOADING")
"""The variables that :func:`use_renderer` sets, or that mujoco and dm_control set on import."""

_variables_lock = threading.RLock()


@cache
def choose_renderer() -> str | None:
    """Return the first OpenGL backend that works, or None. If the user has set one, only it is tried.

    MuJoCo reads ``MUJOCO_GL`` once, on import, so each backend is probed in a subprocess.
    """
    requested = os.environ.get("MUJOCO_GL") or os.environ.get("PYOPENGL_PLATFORM")
    default_backends = ["egl", "osmesa", "glfw"] if sys.platform == "linux" else ["glfw"]
    return next(filter(_can_render, [requested] if requested else default_backends), None)


def require_renderer() -> None:
    """Raise ``UserError`` if no OpenGL backend works."""
    if choose_renderer() is None:
        raise UserError(f"MuJoCo has no working OpenGL backend. Unset MUJOCO_GL if it is set. {INSTALL_HINT}")


def get_renderer_variables() -> dict[str, str]:
    """Return the variables that select the backend of :func:`choose_renderer`, or disable rendering."""
    backend = choose_renderer()
    variables = {"MUJOCO_GL": backend or "off"}
    # With OSMesa, dm_control's render thread has already exited when contexts are freed at shutdown.
    if backend == "osmesa" and "DISABLE_RENDER_THREAD_OFFLOADING" not in os.environ:
        variables["DISABLE_RENDER_THREAD_OFFLOADING"] = "1"
    return variables


def get_chosen_renderer_variables() -> dict[str, str]:
    """Return :func:`get_renderer_variables` if this process has already chosen a backend, and else none.

    A child process that inherits them does not probe the backends that failed here.
    """
    return get_renderer_variables() if choose_renderer.cache_info().currsize else {}


@contextmanager
def preserve_renderer_variables() -> Iterator[None]:
    """Restore ``RENDERER_VARIABLES`` after the block. A lock serializes the blocks of different threads."""
    with _variables_lock:
        original_values = {name: os.environ.get(name) for name in RENDERER_VARIABLES}
        try:
            yield
        finally:
            for name, value in original_values.items():
                if value is None:
                    os.environ.pop(name, None)
                else:
                    os.environ[name] = value


@contextmanager
def use_renderer() -> Iterator[None]:
    """Set the variables of :func:`get_renderer_variables` for the duration of the block."""
    with preserve_renderer_variables():
        os.environ.update(get_renderer_variables())
        yield


def make_with_renderer(make_env: Callable[[], gym.Env]) -> gym.Env:
    """Call ``make_env`` and return its environment, with the chosen backend set whenever it renders."""
    with use_renderer():
        return _UseRenderer(make_env())


class _UseRenderer(gym.Wrapper):
    """Gymnasium reads ``MUJOCO_GL`` when it renders its first frame, in ``render`` or for an observation."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        with use_renderer():
            return self.env.reset(seed=seed, options=options)

    def render(self) -> Any:
        with use_renderer():
            return self.env.render()


def _can_render(backend: str) -> bool:
    """Return whether a subprocess can render a frame with ``backend``."""
    environment = os.environ | {"MUJOCO_GL": backend}
    probe = subprocess.run(
        [sys.executable, "-P", "-c", RENDER_ONE_FRAME], env=environment, capture_output=True
    )
    return probe.returncode == 0


@cache
def get_egl_device(gpu: str) -> str | None:
    """Return the EGL index of ``gpu``, an entry of ``CUDA_VISIBLE_DEVICES``. The two orders can differ."""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": gpu, "MUJOCO_GL": "egl", "PYOPENGL_PLATFORM": "egl"}
    probe = subprocess.run(
        [sys.executable, "-P", "-c", FIND_EGL_DEVICE], env=environment, capture_output=True, text=True
    )
    return next(iter(probe.stdout.split()), None)
