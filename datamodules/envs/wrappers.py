"""Converts the actions, observations and rewards of Gymnasium environments to those of the agents."""

from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any

import cv2
import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import (
    ClipAction,
    FrameStackObservation,
    ReshapeObservation,
    TransformAction,
    TransformObservation,
)

from datamodules.envs.spaces import KeyPath, find_height_axis
from datamodules.envs.validation import get_entry, validate_elements


def rescale_actions(env: gym.Env) -> gym.Env:
    """Accept vectors in [−1, 1], and pass on actions that are inside the environment's Box.

    Gymnasium's ``RescaleAction`` divides by zero where low equals high. It also rounds differently, so the
    episode in a stored checkpoint would not replay exactly.
    """
    box = env.action_space
    assert isinstance(box, spaces.Box)
    center, half_range = box.high / 2 + box.low / 2, box.high / 2 - box.low / 2
    return TransformAction(
        ClipAction(env),
        lambda action: np.asarray(center + half_range * np.reshape(action, box.shape), box.dtype),
        spaces.Box(-1, 1, (box.low.size,), np.float32),
    )


def select_observation(env: gym.Env, path: KeyPath, subspace: gym.Space) -> gym.Env:
    """Keep only the entry at ``path`` of a nested observation. ``subspace`` is the space of that entry."""
    return TransformObservation(env, lambda observation: reduce(get_entry, path, observation), subspace)


def flatten_observations(env: gym.Env) -> gym.Env:
    """Convert observations to float32 vectors, which share no memory with the environment."""
    space = env.observation_space
    flat_space = spaces.Box(-np.inf, np.inf, (spaces.flatdim(space),), np.float32)
    return TransformObservation(
        env, lambda observation: np.array(spaces.flatten(space, observation), np.float32), flat_space
    )


def preprocess_frames(env: gym.Env, image_size: int, grayscale: bool) -> gym.Env:
    """Convert images to uint8 frames, [C, image_size, image_size]. ``grayscale`` applies to RGB only."""
    box, height_axis = env.observation_space, find_height_axis(env.observation_space)
    assert isinstance(box, spaces.Box) and height_axis is not None
    height, width = box.shape[height_axis : height_axis + 2]
    channel_count = prod(box.shape) // (height * width)
    grayscale = grayscale and channel_count == 3
    quantize_image = _make_quantizer(box)

    def convert_image(observation: Any) -> np.ndarray:
        image = quantize_image(np.reshape(observation, box.shape))
        image = np.moveaxis(image, (height_axis, height_axis + 1), (0, 1)).reshape(height, width, -1)
        # INTER_AREA supports at most four channels in one call.
        channel_groups = [
            np.ascontiguousarray(image[..., start : start + 4]) for start in range(0, channel_count, 4)
        ]
        image = np.dstack(
            [
                cv2.resize(group, (image_size, image_size), interpolation=cv2.INTER_AREA)
                for group in channel_groups
            ]
        )
        return cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)[None] if grayscale else image.transpose(2, 0, 1).copy()

    shape = (1 if grayscale else channel_count, image_size, image_size)
    return TransformObservation(env, convert_image, spaces.Box(0, 255, shape, np.uint8))


def stack_frames(env: gym.Env, frame_count: int) -> gym.Env:
    """Concatenate the latest frames along the channel axis. An episode's first frame pads the stack."""
    channel_count, *image_shape = env.observation_space.shape or ()
    return ReshapeObservation(
        FrameStackObservation(env, frame_count, padding_type="reset"),
        (frame_count * channel_count, *image_shape),
    )


class ClipLearningReward(gym.Wrapper):
    """Set ``info["learning_reward"]`` to the reward clipped to [−1, 1]. The score stays unclipped."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        info = info | {"learning_reward": min(max(float(reward), -1), 1)}
        return observation, reward, terminated, truncated, info


class TruncateOnPhysicsError(gym.Wrapper):
    """Truncate an episode of a Gymnasium MuJoCo environment when the simulation diverges.

    MuJoCo itself resets the state and continues, which would join two episodes.
    """

    def __init__(self, env: gym.Env) -> None:
        # mujoco selects its OpenGL backend on import, so it is not imported at module level.
        import mujoco  # type: ignore[import-untyped]

        super().__init__(env)
        warning = mujoco.mjtWarning
        self.warning_indices = [
            int(code) for code in (warning.mjWARN_BADQPOS, warning.mjWARN_BADQVEL, warning.mjWARN_BADQACC)
        ]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.last_observation, info = self.env.reset(seed=seed, options=options)
        self.warning_counts = self.unwrapped.get_wrapper_attr("data").warning.number  # a view
        self.warning_counts[self.warning_indices] = 0
        return self.last_observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        if any(self.warning_counts[index] for index in self.warning_indices):
            return self.last_observation, 0.0, False, True, {"physics_error": True}
        self.last_observation = result[0]
        return result


def handle_physics_errors(env: gym.Env) -> gym.Env:
    """Apply :class:`TruncateOnPhysicsError` if ``env`` simulates with MuJoCo."""
    uses_mujoco = type(getattr(env.unwrapped, "data", None)).__name__ == "MjData"
    return TruncateOnPhysicsError(env) if uses_mujoco else env


def _make_quantizer(box: spaces.Box) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that maps the bounds of ``box`` to 0 and 255. uint8 images are not scaled."""
    if box.dtype == np.uint8:
        return lambda image: np.asarray(image, np.uint8)
    low, high = box.low.astype(np.float32), box.high.astype(np.float32)
    scale = 255 / np.where(high > low, high - low, 1)
    expected = f"a value within the image's bounds, {low.min():g} to {high.max():g}"

    def quantize_image(image: np.ndarray) -> np.ndarray:
        levels = np.rint((np.asarray(image, np.float32) - low) * scale)
        validate_elements(image, (levels >= 0) & (levels <= 255), expected)
        return levels.astype(np.uint8)

    return quantize_image
