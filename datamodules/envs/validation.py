"""Checks the values that an environment returns, before they reach the replay buffer or a score."""

import reprlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from datamodules.envs.spaces import format_space, get_children
from datamodules.runtime.errors import InvalidEnvOutputError

FLOAT32_MAX = np.finfo(np.float32).max
MAX_REWARD = float(FLOAT32_MAX)


def convert_reward(reward: Any, label: str = "reward") -> float:
    """Return ``reward``, a number or an array with one element, as a float that is finite in float32."""
    try:
        value = float(np.asarray(reward).item() if isinstance(reward, (np.ndarray, list, tuple)) else reward)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise _make_error(label, reward, "one number") from None
    if not abs(value) <= MAX_REWARD:
        raise _make_error(label, value, "a finite float32 value")
    return value


def validate_array(value: Any, shape: tuple[int, ...], label: str = "observation") -> np.ndarray:
    """Return ``value`` as an array. It must be numeric, finite in float32 and have ``shape``.

    Axes of length 1 are added or removed as needed.
    """
    try:
        array = np.asarray(value)
        if array.dtype.kind not in "biuf":
            array = array.astype(
                np.float64, casting="unsafe" if array.dtype == object and array.ndim else "safe"
            )
    except (TypeError, ValueError):
        raise _make_error(label, value, f"a numeric array of shape {shape}") from None
    if array.shape != shape:
        if array.squeeze().shape != tuple(length for length in shape if length != 1):
            raise _make_error(f"the shape of {label}", array.shape, str(shape))
        array = array.reshape(shape)
    if array.dtype.kind == "f":
        validate_elements(array, np.abs(array) <= FLOAT32_MAX, "a finite float32 value", label)
    return array


def validate_elements(
    array: np.ndarray, is_valid: np.ndarray, expected: str, label: str = "observation"
) -> None:
    """Raise an error that names the first element of ``array`` for which ``is_valid`` is false."""
    if not is_valid.all():
        index = np.argwhere(~is_valid)[0].tolist()
        raise _make_error(f"{label}{index or ''}", array[tuple(index)].item(), expected)


def get_entry(value: Any, key: Any, label: str = "observation") -> Any:
    """Return ``value[key]`` of an observation whose space is a Dict or a Tuple."""
    try:
        return value[key]
    except (LookupError, TypeError):
        raise _make_error(label, value, f"an entry {key!r}") from None


def validate_observation(value: Any, space: gym.Space, label: str = "observation") -> None:
    """Check ``value`` against ``space``. A Box's bounds are not enforced: valid states often exceed them."""
    if isinstance(space, spaces.Box):
        array = validate_array(value, space.shape, label)
        if space.low.dtype.kind != "f" and array.dtype != space.dtype:
            with np.errstate(invalid="ignore"):
                is_exact = array.astype(space.dtype) == array
            validate_elements(array, is_exact, f"a value of dtype {space.dtype}", label)
    elif isinstance(space, spaces.Dict | spaces.Tuple):
        for key, child in get_children(space).items():
            validate_observation(get_entry(value, key, label), child, f"{label}[{key!r}]")
    elif not _is_in_space(space, value):
        raise _make_error(label, value, f"an element of {format_space(space)}")


class ValidateStepResults(gym.Wrapper):
    """Validate the results of ``reset`` and ``step`` except the observation, and convert the scalars."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        result: Any = self.env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise _make_error("the result of reset", result, "(observation, info)")
        return result[0], result[1] if isinstance(result[1], dict) else {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not isinstance(info, Mapping):
            raise _make_error("info", info, "a dict")
        flags = _convert_flag(terminated, "terminated"), _convert_flag(truncated, "truncated")
        return observation, convert_reward(reward), *flags, info


class ValidateObservations(gym.ObservationWrapper):
    """Check each observation against the observation space, before a conversion can hide a mismatch."""

    def observation(self, observation: Any) -> Any:
        validate_observation(observation, self.observation_space)
        return observation


def _is_in_space(space: gym.Space, value: Any) -> bool:
    """Return whether ``value`` is in ``space``, whatever the width of its integer dtype."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        array = np.asarray(value)
        if array.dtype.kind in "iu" and (array.astype(space.dtype) == array).all():
            value = array.astype(space.dtype)
    return value in space


def _convert_flag(flag: Any, label: str) -> bool:
    if isinstance(flag, bool):
        return flag
    if np.size(flag) != 1:
        raise _make_error(label, flag, "one bool")
    return bool(np.asarray(flag).item())


def _make_error(label: str, value: Any, expected: str) -> InvalidEnvOutputError:
    return InvalidEnvOutputError(f"{label} is {' '.join(reprlib.repr(value).split())}, expected {expected}.")
