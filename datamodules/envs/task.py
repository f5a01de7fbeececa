"""The base class of all tasks."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import gymnasium as gym

from datamodules.envs.spec import EnvSpec


@dataclass(frozen=True)
class Task(ABC):
    """A factory of environments.

    An episode must be a deterministic function of its ``reset(seed=...)`` and its actions, because a resume
    replays them. Rewards are the benchmark's score. Two optional keys in the info of ``step`` override what
    the agent learns from: ``learning_reward`` replaces the reward, and ``return_ends`` replaces
    ``terminated``. The frame stack restarts after a step with ``return_ends``.

    Two more info keys are optional. ``physics_error`` marks a step that truncated the episode because the
    simulation diverged, and that repeats the previous frame. ``simulator_state`` is an array that a resume
    compares instead of the observation, whose pixels may depend on the renderer.

    Args:
        name: The task name, as used on the command line and in the path of the run directory.
    """

    name: str
    family: ClassVar[str]

    @property
    def parallel_evaluation(self) -> bool:
        """Whether evaluation episodes are slow enough to be distributed over subprocesses."""
        return False

    @classmethod
    def get_family(cls, name: str, settings: dict[str, Any]) -> str:
        """Return the benchmark family whose presets apply to task ``name`` with the options ``settings``."""
        return cls.family

    @classmethod
    def list_families(cls, name: str, settings: dict[str, Any]) -> list[str]:
        """Return the result of :meth:`get_family`, and then the alternatives for a method that it lacks."""
        return [cls.get_family(name, settings)]

    @classmethod
    def get_default_options(cls, name: str, family: str | None = None) -> dict[str, Any]:
        """Return the constructor defaults that depend on ``name`` and ``family``. A config stores them."""
        return {}

    def make_render_env(self) -> gym.Env:
        """Create an evaluation environment whose ``render`` returns an RGB image."""
        return self.make_env(training=False)

    def check_system_requirements(self) -> None:  # noqa: B027
        """Raise ``UserError`` if this machine cannot run the task. It is called before a run starts."""

    @abstractmethod
    def make_env(self, training: bool) -> gym.Env:
        """Create an environment, for training if ``training`` is true and otherwise for evaluation."""

    @abstractmethod
    def get_spec(self) -> EnvSpec:
        """Return the spec of the environments that :meth:`make_env` creates."""
