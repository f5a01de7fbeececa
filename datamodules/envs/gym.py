"""Tasks for any environment that is registered with Gymnasium."""

import pkgutil
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium import spaces
from gymnasium.wrappers import TransformAction

from datamodules.envs.rendering import make_with_renderer, preserve_renderer_variables
from datamodules.envs.spaces import find_subspace, is_image, validate_action_space, validate_observation_space
from datamodules.envs.spec import EnvSpec
from datamodules.envs.task import Task
from datamodules.envs.termination import derive_termination_rule
from datamodules.envs.validation import ValidateObservations, ValidateStepResults
from datamodules.envs.wrappers import (
    ClipLearningReward,
    flatten_observations,
    handle_physics_errors,
    preprocess_frames,
    rescale_actions,
    select_observation,
    stack_frames,
)
from datamodules.runtime.errors import UserError, validate_range

DEFAULT_TIME_LIMIT = 10_000


@dataclass(frozen=True)
class GymTask(Task):
    """A user-defined Gymnasium environment. One environment step is one agent step.

    Images, with channels first or last, are scaled to uint8, resized and stacked: to four grayscale 84×84
    frames if actions are discrete, as on Atari, and otherwise to three 100×100 frames, as on DMC. Any other
    observation is flattened to a state.

    Args:
        name: A Gymnasium id. ``package:Env-v0`` imports the package first.
        options: Keyword arguments for the environment's constructor.
        max_steps: The episode time limit, in steps. Defaults to the registered limit, or else 10,000.
        termination_rule: The import path of a function that maps states, a tensor [..., O], to whether they
            are terminal. The model-based methods use it. For Gymnasium's own MuJoCo environments, the
            default is derived from their constructor's arguments.
        image_size: The height and width of a frame, in pixels.
        frame_stack: The number of frames in an observation.
        clip_rewards: Whether the agent learns from rewards clipped to [−1, 1]. Defaults to true only for
            images with discrete actions, as on Atari.
        observation_key: The entry of a Dict or Tuple observation that the agent receives, such as ``camera``
            or ``sensors.front``. Required if an entry is an image, unless ``flatten`` is set.
        flatten: Whether images are also flattened to a state.
    """

    options: dict[str, Any] | None = None
    max_steps: int | None = None
    termination_rule: str | None = None
    image_size: int | None = None
    frame_stack: int | None = None
    clip_rewards: bool | None = None
    observation_key: str | int | None = None
    flatten: bool = False

    def __post_init__(self) -> None:
        validate_range(1, max_steps=self.max_steps, image_size=self.image_size, frame_stack=self.frame_stack)

    @classmethod
    def get_family(cls, name: str, settings: dict[str, Any]) -> str:
        """Return the benchmark family that matches the spaces of environment ``name`` with ``settings``."""
        options = {key: settings[key] for key in ("options", "observation_key", "flatten") if key in settings}
        spec = cls(name, **options).get_spec()
        if spec.pixels:
            return "atari" if spec.discrete else "dmc"
        return "classic" if spec.discrete else "mujoco"

    def make_env(self, training: bool) -> gym.Env:
        return self._wrap_env(self._make_base_env())

    def make_render_env(self) -> gym.Env:
        with self._make_base_env() as env:
            supports_rgb_array = "rgb_array" in env.metadata.get("render_modes", [])
        if not supports_rgb_array:
            raise UserError(f"{self.name} has no render mode rgb_array, which video recording requires.")
        # The environment may render with MuJoCo.
        return make_with_renderer(lambda: self._wrap_env(self._make_base_env(render_mode="rgb_array")))

    def get_spec(self) -> EnvSpec:
        with self.make_env(training=True) as env:
            shape, action_space = env.observation_space.shape, env.action_space
        assert shape
        discrete = isinstance(action_space, spaces.Discrete)
        return EnvSpec(
            observation_shape=shape,
            actions=spaces.flatdim(action_space),
            discrete=discrete,
            frame_stack=self._get_frame_stack(discrete) if len(shape) == 3 else 1,
            time_limit=env.get_wrapper_attr("_max_episode_steps"),
            termination_rule=self._load_termination_fn() or self._derive_termination_fn(env),
        )

    def _make_base_env(self, **extra_options: Any) -> gym.Env:
        try:
            options = {"disable_env_checker": True} | (self.options or {}) | extra_options
            with preserve_renderer_variables():  # the environment may import mujoco
                env = gym.make(self.name, max_episode_steps=self.max_steps, **options)
        except (gym.error.Error, ImportError, TypeError) as error:
            raise UserError(f"Cannot make {self.name}: {' '.join(str(error).split())}") from None
        has_time_limit = env.spec and env.spec.max_episode_steps
        return env if has_time_limit else gym.wrappers.TimeLimit(env, DEFAULT_TIME_LIMIT)

    def _wrap_env(self, env: gym.Env) -> gym.Env:
        """Validate the spaces of ``env``, and convert its actions and outputs to those of the agents."""
        for attribute in "action_space", "observation_space":
            if not isinstance(getattr(env, attribute, None), gym.Space):
                raise UserError(f"{self.name} must set {attribute} to a gymnasium.Space.")
        env = ValidateStepResults(handle_physics_errors(env))
        if self.observation_key is not None:
            env = select_observation(
                env, *find_subspace(self.name, env.observation_space, self.observation_key)
            )
        action_space = env.action_space
        validate_action_space(self.name, action_space)
        validate_observation_space(self.name, env.observation_space, self.flatten)
        env = ValidateObservations(env)

        discrete = isinstance(action_space, spaces.Discrete)
        if isinstance(action_space, spaces.Discrete):
            env = TransformAction(
                env, lambda index: int(action_space.start + index), spaces.Discrete(action_space.n)
            )
        else:
            env = rescale_actions(env)
        pixels = is_image(env.observation_space) and not self.flatten
        if (discrete and pixels) if self.clip_rewards is None else self.clip_rewards:
            env = ClipLearningReward(env)
        if not pixels:
            return flatten_observations(env)
        env = preprocess_frames(env, self.image_size or (84 if discrete else 100), grayscale=discrete)
        return stack_frames(env, self._get_frame_stack(discrete))

    def _get_frame_stack(self, discrete: bool) -> int:
        return self.frame_stack or (4 if discrete else 3)

    def _derive_termination_fn(self, env: gym.Env) -> Any:
        try:
            return derive_termination_rule(env)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"Each healthy range in the env.options of {self.name} must be two numbers: {error}."
            ) from None

    def _load_termination_fn(self) -> Any:
        try:
            return self.termination_rule and pkgutil.resolve_name(self.termination_rule)
        except (ImportError, AttributeError, ValueError) as error:
            raise UserError(
                f"Cannot import the termination rule '{self.termination_rule}': {error}."
            ) from None
