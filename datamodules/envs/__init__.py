"""The benchmarks' environments, behind the Gymnasium API."""

from datamodules.envs.atari import AtariTask
from datamodules.envs.dmc import DMCTask
from datamodules.envs.gym import GymTask
from datamodules.envs.mujoco import MuJoCoTask
from datamodules.envs.spec import EnvSpec
from datamodules.envs.task import Task

__all__ = ["AtariTask", "DMCTask", "EnvSpec", "GymTask", "MuJoCoTask", "Task"]
