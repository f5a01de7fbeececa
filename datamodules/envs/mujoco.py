"""BMPO's and MBPO's tasks with state observations, on Gymnasium. Only video recording requires OpenGL."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from torch import Tensor

from datamodules.envs.rendering import make_with_renderer, preserve_renderer_variables, require_renderer
from datamodules.envs.spec import EnvSpec
from datamodules.envs.task import Task
from datamodules.envs.termination import is_inverted_pendulum_terminal
from datamodules.envs.wrappers import flatten_observations, handle_physics_errors, rescale_actions
from datamodules.runtime.errors import make_unknown_name_error


def is_hopper_terminal(states: Tensor) -> Tensor:
    height, pitch = states[..., 0], states[..., 1]
    return ~((height > 0.7) & (pitch.abs() < 0.2) & (states[..., 1:].abs() < 100).all(-1))


def is_walker_terminal(states: Tensor) -> Tensor:
    height, pitch = states[..., 0], states[..., 1]
    return ~((height > 0.8) & (height < 2.0) & (pitch.abs() < 1))


def is_ant_terminal(states: Tensor) -> Tensor:
    height = states[..., 0]
    return ~((height >= 0.2) & (height <= 1.0))


def is_humanoid_terminal(states: Tensor) -> Tensor:
    height = states[..., 0]
    return ~((height > 1.0) & (height < 2.0))


@dataclass(frozen=True)
class MuJoCoEnvConfig:
    """The Gymnasium id, dimensions, termination rule and constructor arguments of a task."""

    gymnasium_id: str
    observation_dim: int
    action_dim: int
    termination_rule: Callable[[Tensor], Tensor] | None = None
    env_kwargs: dict[str, Any] = field(default_factory=dict)


WALKER2D_LEGACY_XML_KWARGS = {"xml_file": "walker2d.xml"}  # v5's default doubles the right foot's friction
NO_TERMINATION_KWARGS = {"terminate_when_unhealthy": False}
TRUNCATED_HUMANOID_KWARGS = {  # MBPO observes only positions and velocities
    f"include_{entry}_in_observation": False for entry in ("cinert", "cvel", "qfrc_actuator", "cfrc_ext")
}

ENV_CONFIGS = {
    "pendulum": MuJoCoEnvConfig("Pendulum-v1", 3, 1),
    "hopper": MuJoCoEnvConfig("Hopper-v5", 11, 3, is_hopper_terminal),
    "hopper-nt": MuJoCoEnvConfig("Hopper-v5", 11, 3, env_kwargs=NO_TERMINATION_KWARGS),
    "walker2d": MuJoCoEnvConfig("Walker2d-v5", 17, 6, is_walker_terminal, WALKER2D_LEGACY_XML_KWARGS),
    "walker2d-nt": MuJoCoEnvConfig(
        "Walker2d-v5", 17, 6, env_kwargs=WALKER2D_LEGACY_XML_KWARGS | NO_TERMINATION_KWARGS
    ),
    "ant": MuJoCoEnvConfig("Ant-v5", 27, 8, is_ant_terminal, {"include_cfrc_ext_in_observation": False}),
    "halfcheetah": MuJoCoEnvConfig("HalfCheetah-v5", 17, 6),
    "humanoid": MuJoCoEnvConfig("Humanoid-v5", 45, 17, is_humanoid_terminal, TRUNCATED_HUMANOID_KWARGS),
    "inverted-pendulum": MuJoCoEnvConfig("InvertedPendulum-v5", 4, 1, is_inverted_pendulum_terminal),
}


@dataclass(frozen=True)
class MuJoCoTask(Task):
    """One of BMPO's or MBPO's tasks.

    Args:
        name: One of BMPO's ``pendulum``, ``hopper``, ``hopper-nt``, ``walker2d``, ``walker2d-nt`` and
            ``ant``, or MBPO's ``halfcheetah``, ``humanoid`` and ``inverted-pendulum``.
    """

    family: ClassVar[str] = "mujoco"

    def __post_init__(self) -> None:
        if self.name not in ENV_CONFIGS:
            raise make_unknown_name_error("task", self.name, ENV_CONFIGS)

    @staticmethod
    def list_names() -> list[str]:
        return list(ENV_CONFIGS)

    def make_env(self, training: bool, render_mode: str | None = None) -> gym.Env:
        config = ENV_CONFIGS[self.name]
        with preserve_renderer_variables():  # the first call imports mujoco
            env = gym.make(
                config.gymnasium_id, disable_env_checker=True, render_mode=render_mode, **config.env_kwargs
            )
        if self.name.endswith("-nt"):
            env = NoTerminationReward(env)
        return flatten_observations(rescale_actions(handle_physics_errors(env)))

    def make_render_env(self) -> gym.Env:
        make_env = partial(self.make_env, training=False, render_mode="rgb_array")
        if self.name == "pendulum":  # rendered by pygame
            return make_env()
        require_renderer()
        return make_with_renderer(make_env)

    def get_spec(self) -> EnvSpec:
        config = ENV_CONFIGS[self.name]
        return EnvSpec(
            observation_shape=(config.observation_dim,),
            actions=config.action_dim,
            discrete=False,
            time_limit=gym.spec(config.gymnasium_id).max_episode_steps,
            termination_rule=config.termination_rule,
        )


class NoTerminationReward(gym.Wrapper):
    """Sets the reward to v_x + 1 − 0.1‖a‖² − 3(z − 1.3)², with velocity and height from before the step."""

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        physics = self.get_wrapper_attr("data")
        reward = physics.qvel[0] + 1 - 0.1 * np.square(action).sum() - 3 * (physics.qpos[1] - 1.3) ** 2
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(reward), terminated, truncated, info
