"""The termination rules of Gymnasium's MuJoCo environments, as tensor functions of the observation."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

import gymnasium as gym
from torch import Tensor

ROBOTS_BY_ENTRY_POINT = {
    f"gymnasium.envs.mujoco.{robot}_v{version}:{class_name}": robot
    for robot, class_name in {
        "ant": "AntEnv",
        "hopper": "HopperEnv",
        "humanoid": "HumanoidEnv",
        "inverted_double_pendulum": "InvertedDoublePendulumEnv",
        "inverted_pendulum": "InvertedPendulumEnv",
        "walker2d": "Walker2dEnv",
    }.items()
    for version in (4, 5)
}

HOPPER_VELOCITY_CLIP = 10
"""Hopper's observation clips velocities to this magnitude, but its termination tests the unclipped ones."""

HOPPER_UNSTABLE_VELOCITY = 100
"""Hopper's default limit, which only an unstable simulation exceeds."""


class Interval(NamedTuple):
    """The range from ``low`` to ``high`` for each entry of ``state[start:stop]``."""

    start: int
    stop: int | None
    low: float
    high: float
    is_closed: bool = False

    def contains_states(self, states: Tensor) -> Tensor:
        """Return whether each of ``states``, [..., O], has all its selected entries in range. NaN is not."""
        values = states[..., self.start : self.stop]
        if self.is_closed:
            return ((values >= self.low) & (values <= self.high)).all(-1)
        return ((values > self.low) & (values < self.high)).all(-1)


@dataclass(frozen=True)
class IntervalRule:
    """A termination rule by which a state is terminal unless it lies in all ``intervals``."""

    intervals: tuple[Interval, ...]

    def __post_init__(self) -> None:  # a checkpoint stores each interval as a list
        object.__setattr__(self, "intervals", tuple(Interval(*interval) for interval in self.intervals))

    def __call__(self, states: Tensor) -> Tensor:
        is_healthy = self.intervals[0].contains_states(states)
        for interval in self.intervals[1:]:
            is_healthy = is_healthy & interval.contains_states(states)
        return ~is_healthy


def is_inverted_pendulum_terminal(states: Tensor) -> Tensor:
    return ~((states[..., 1].abs() <= 0.2) & states.isfinite().all(-1))


def is_inverted_double_pendulum_terminal(states: Tensor) -> Tensor:
    """Return whether the tip of the two poles, each 0.6 long, is at a height of at most 1."""
    angles = states[..., 1:3].atan2(states[..., 3:5])
    return ~(0.6 * (angles[..., 0].cos() + angles.sum(-1).cos()) > 1)


def derive_termination_rule(env: gym.Env) -> Callable[[Tensor], Tensor] | None:
    """Return the termination rule of ``env`` from its constructor's arguments.

    Return None if ``env`` is not one of Gymnasium's own MuJoCo environments, if its id is registered with
    additional wrappers, if it never terminates, or if its observation does not determine termination.
    """
    spec = env.unwrapped.spec
    robot = spec and ROBOTS_BY_ENTRY_POINT.get(str(spec.entry_point))
    if not spec or not robot or gym.spec(spec.id).additional_wrappers:
        return None
    if robot == "inverted_pendulum":
        return is_inverted_pendulum_terminal
    parameters = inspect.signature(type(env.unwrapped)).parameters
    defaults = {name: parameter.default for name, parameter in parameters.items()}
    arguments = defaults | spec.kwargs
    if robot == "inverted_double_pendulum":  # another model file may have other pole lengths
        has_default_model = arguments.get("xml_file") == defaults.get("xml_file")
        return is_inverted_double_pendulum_terminal if has_default_model else None
    return _derive_locomotion_rule(robot, arguments) if arguments["terminate_when_unhealthy"] else None


def _derive_locomotion_rule(robot: str, arguments: dict[str, Any]) -> IntervalRule | None:
    """Return the rule of the ``healthy_*_range`` entries of ``robot``'s constructor ``arguments``."""

    def make_interval(start: int, stop: int | None, name: str, is_closed: bool = False) -> Interval:
        low, high = map(float, arguments[f"healthy_{name}_range"])
        return Interval(start, stop, low, high, is_closed)

    is_planar = robot in ("hopper", "walker2d")
    height_index = 0 if arguments["exclude_current_positions_from_observation"] else 1 if is_planar else 2
    intervals = [make_interval(height_index, height_index + 1, "z", is_closed=robot == "ant")]
    if is_planar:
        intervals.append(make_interval(height_index + 1, height_index + 2, "angle"))
    if robot == "ant":
        intervals.append(Interval(0, None, -inf, inf))
    if robot == "hopper":
        intervals.append(state_interval := make_interval(height_index + 1, None, "state"))
        bounds = state_interval.low, state_interval.high
        if any(HOPPER_VELOCITY_CLIP < abs(bound) < HOPPER_UNSTABLE_VELOCITY for bound in bounds):
            return None
    return IntervalRule(tuple(intervals))
