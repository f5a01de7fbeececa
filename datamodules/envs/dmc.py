"""The DeepMind Control Suite, with pixel or state observations."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from math import prod
from types import ModuleType
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from datamodules.envs.rendering import require_renderer, use_renderer
from datamodules.envs.spec import EnvSpec
from datamodules.envs.task import Task
from datamodules.envs.wrappers import stack_frames
from datamodules.runtime.errors import UserError, make_unknown_name_error, validate_range
from datamodules.runtime.profiling import time_phase

EPISODE_STEPS = 1000
MAX_RESET_ATTEMPTS = 10

STATE_FAMILY = "mujoco"
"""The family whose presets apply to state observations."""

STATE_OPTIONS = {"pixels": False, "action_repeat": 2}
"""The defaults in that family. The action repeat is TD-MPC2's (Hansen et al., nicklashansen/tdmpc2)."""

DEFAULT_CAMERAS = {"quadruped": 2}
"""The default camera by domain, where it is not 0. The quadruped is about 10 pixels wide in camera 0."""

TASKS_BY_DOMAIN = {
    "acrobot": "swingup swingup_sparse",
    "ball_in_cup": "catch",
    "cartpole": "balance balance_sparse swingup swingup_sparse two_poles three_poles",
    "cheetah": "run",
    "dog": "stand walk trot run fetch",
    "finger": "spin turn_easy turn_hard",
    "fish": "upright swim",
    "hopper": "stand hop",
    "humanoid": "stand walk run run_pure_state",
    "humanoid_CMU": "stand walk run",
    "manipulator": "bring_ball bring_peg insert_ball insert_peg",
    "pendulum": "swingup",
    "point_mass": "easy hard",
    "quadruped": "walk run escape fetch",
    "reacher": "easy hard",
    "stacker": "stack_2 stack_4",
    "swimmer": "swimmer6 swimmer15",
    "walker": "stand walk run",
}
"""``dm_control.suite.ALL_TASKS``, which cannot be imported without selecting an OpenGL backend.

The two ``lqr`` tasks are omitted, because they have no time limit.
"""


@dataclass(frozen=True)
class DMCTask(Task):
    """A dm_control task. One environment step is one simulator step.

    Args:
        name: The domain and task, such as ``cartpole-swingup``.
        action_repeat: The number of simulator steps for which each action is repeated (R). The commands
            default to 2 for states.
        image_size: The height and width of a rendered frame, in pixels.
        frame_stack: The number of frames in an observation.
        camera: The index of the camera to render from. Defaults to 2 for quadruped, and otherwise to 0.
        shadows: Whether shadows and reflections are rendered, as in the benchmark. Software rendering is
            about four times as fast without them.
        pixels: Whether the agent observes frames. Otherwise it observes the task's state entries,
            concatenated: ``image_size`` and ``frame_stack`` are unused, and only a video requires OpenGL.
            The commands default to false for a method that has no pixel preset.
    """

    action_repeat: int = 4
    image_size: int = 100
    frame_stack: int = 3
    camera: int | None = None
    shadows: bool = True
    pixels: bool = True
    family: ClassVar[str] = "dmc"

    def __post_init__(self) -> None:
        validate_range(1, action_repeat=self.action_repeat, frame_stack=self.frame_stack)
        validate_range(8, 480, image_size=self.image_size)  # the models' offscreen buffer has 480 rows
        if EPISODE_STEPS % self.action_repeat:
            raise UserError(f"action_repeat must divide {EPISODE_STEPS}, but is {self.action_repeat}.")
        if self.name not in self.list_names():
            raise make_unknown_name_error("task", self.name, self.list_names())

    @staticmethod
    def list_names() -> list[str]:
        return [f"{domain}-{task}" for domain, tasks in TASKS_BY_DOMAIN.items() for task in tasks.split()]

    @classmethod
    def get_family(cls, name: str, settings: dict[str, Any]) -> str:
        return STATE_FAMILY if settings.get("pixels") is False else cls.family

    @classmethod
    def list_families(cls, name: str, settings: dict[str, Any]) -> list[str]:
        return [cls.get_family(name, settings)] if "pixels" in settings else [cls.family, STATE_FAMILY]

    @classmethod
    def get_default_options(cls, name: str, family: str | None = None) -> dict[str, Any]:
        options = {"camera": DEFAULT_CAMERAS.get(name.partition("-")[0], 0)}
        return options | STATE_OPTIONS if family == STATE_FAMILY else options

    @property
    def parallel_evaluation(self) -> bool:
        return self.pixels

    @property
    def camera_id(self) -> int:
        return self.get_default_options(self.name)["camera"] if self.camera is None else self.camera

    def check_system_requirements(self) -> None:
        if self.pixels:
            require_renderer()

    def make_env(self, training: bool) -> gym.Env:
        self.check_system_requirements()
        if self.pixels:
            return stack_frames(DMCEnv(self), self.frame_stack)
        return DMCEnv(self, is_rendered=False)

    def make_render_env(self) -> gym.Env:
        require_renderer()
        return self.make_env(training=False) if self.pixels else DMCEnv(self)

    def get_spec(self) -> EnvSpec:
        state_dim, action_dim, camera_count = _get_dimensions(self.name)
        validate_range(0, camera_count - 1, camera=self.camera_id)
        stack_shape = (3 * self.frame_stack, self.image_size, self.image_size)
        return EnvSpec(
            observation_shape=stack_shape if self.pixels else (state_dim,),
            actions=action_dim,
            discrete=False,
            frame_stack=self.frame_stack if self.pixels else 1,
            env_steps_per_action=self.action_repeat,
            time_limit=EPISODE_STEPS // self.action_repeat,
        )


@contextmanager
def _preserve_root_handlers() -> Iterator[None]:
    """Remove the root handlers that the block adds. absl calls ``logging.basicConfig`` whenever it logs."""
    original_handlers = set(logging.root.handlers)
    try:
        yield
    finally:
        for handler in set(logging.root.handlers) - original_handlers:
            logging.root.removeHandler(handler)


class DMCEnv(gym.Env):
    """Repeats each action ``task.action_repeat`` times, and returns a channels-first RGB frame or a state.

    Args:
        task: The task's settings.
        is_rendered: Whether the environment may render, and therefore use OpenGL.
    """

    def __init__(self, task: DMCTask, is_rendered: bool = True) -> None:
        self.task = task
        self.simulator = _load_simulator(task.name)
        if not is_rendered:  # quadruped-escape's reset reads `contexts`, a property that initializes OpenGL
            physics = self.simulator.physics
            physics.__class__ = _make_headless_class(physics.__class__)
        self.physics_error_type = import_module("dm_control.rl.control").PhysicsError
        if not task.shadows:
            self.simulator.physics.model.vis.quality.shadowsize = 0
            self.simulator.physics.model.mat_reflectance[:] = 0
        self.metadata = {"render_fps": 1 / (task.action_repeat * self.simulator.control_timestep())}
        bounds = self.simulator.action_spec()
        self.action_center, self.action_half_range = (
            (bounds.maximum + bounds.minimum) / 2,
            (bounds.maximum - bounds.minimum) / 2,
        )
        self.action_space = gym.spaces.Box(-1, 1, bounds.shape, np.float32)
        self.observation_space = (
            gym.spaces.Box(0, 255, (3, task.image_size, task.image_size), np.uint8)
            if task.pixels
            else gym.spaces.Box(-np.inf, np.inf, (_get_dimensions(task.name)[0],), np.float32)
        )

    @_preserve_root_handlers()  # dm_control logs when it creates an OpenGL context
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        for attempt in range(1, MAX_RESET_ATTEMPTS + 1):  # some tasks simulate while they initialize
            self.simulator.task.random.seed(self.np_random.integers(2**32))
            try:
                time_step = self.simulator.reset()
                break
            except self.physics_error_type:
                if attempt == MAX_RESET_ATTEMPTS:
                    raise
        self.last_observation = self._get_observation(time_step)
        return self.last_observation, self._get_info()

    @_preserve_root_handlers()  # and when the simulation diverges
    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        control = self.action_center + self.action_half_range * action
        reward = 0.0
        for _ in range(self.task.action_repeat):
            try:
                time_step = self.simulator.step(control)
            except self.physics_error_type:  # MuJoCo has reset the state, so there is no observation
                return self.last_observation, reward, False, True, {"physics_error": True}
            reward += float(time_step.reward)
            if time_step.last():
                break
        terminated = bool(time_step.last() and time_step.discount == 0)
        self.last_observation = self._get_observation(time_step)
        truncated = time_step.last() and not terminated
        return self.last_observation, reward, terminated, truncated, self._get_info()

    def render(self) -> Any:
        return self.simulator.physics.render(320, 320, self.task.camera_id)

    def close(self) -> None:
        self.simulator.physics.free()

    def _get_info(self) -> dict[str, Any]:
        return {"simulator_state": self.simulator.physics.get_state()}

    def _get_observation(self, time_step: Any) -> np.ndarray:
        if self.task.pixels:
            return self._render_frame()
        return np.concatenate(list(time_step.observation.values()), axis=None, dtype=np.float32)

    @time_phase("rendering")
    def _render_frame(self) -> np.ndarray:
        image_size = self.task.image_size
        return (
            self.simulator.physics.render(image_size, image_size, self.task.camera_id)
            .transpose(2, 0, 1)
            .copy()
        )


@cache
def _import_suite() -> ModuleType:
    """Import ``dm_control.suite`` with a working OpenGL backend, which is then fixed for the process."""
    if not find_spec("dm_control"):
        raise UserError("DeepMind Control tasks require dm_control: pip install --no-deps dm_control")
    with use_renderer():
        return import_module("dm_control.suite")


def _load_simulator(name: str) -> Any:
    """Create the dm_control environment of task ``name``, and leave the logging configuration unchanged."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "settotalmass" not in record.getMessage()  # a deprecation in the suite's own cheetah model

    with _preserve_root_handlers():
        suite = _import_suite()
        logger = logging.getLogger("absl")  # after the import, in which absl creates it with its own class
        logger.addFilter(is_relevant)
        try:
            return suite.load(*name.split("-"))
        finally:
            logger.removeFilter(is_relevant)


@cache
def _make_headless_class(physics_class: type) -> type:
    """Return a subclass of ``physics_class`` that has no OpenGL contexts."""
    return type(physics_class.__name__, (physics_class,), {"contexts": None})


@cache
def _get_dimensions(name: str) -> tuple[int, int, int]:
    """Return the state dimension, the action dimension and the camera count of task ``name``."""
    simulator = _load_simulator(name)
    state_dim = sum(prod(entry.shape) for entry in simulator.observation_spec().values())
    return state_dim, int(simulator.physics.model.nu), int(simulator.physics.model.ncam)
