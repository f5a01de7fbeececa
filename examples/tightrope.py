"""An environment of your own: python -m benchmarks.run --config examples/tightrope.yaml"""

from typing import Any

import gymnasium as gym
import numpy as np
from torch import Tensor


class Tightrope(gym.Env):
    """Stay upright, for 1 a step. The state is the lean and its rate, and the action pushes against them."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-3, 3, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)  # draw from self.np_random only, and a run resumes exactly
        self.state = self.np_random.uniform(-0.3, 0.3, 2)
        return self.state, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        lean, rate = self.state
        rate += 0.1 * (3 * lean + action[0])
        self.state = np.array([lean + 0.1 * rate, rate])
        return self.state, 1.0, bool(abs(self.state[0]) > 1), False, {}


def has_fallen(states: Tensor) -> Tensor:
    """Which of the model's imagined states, [..., 2], would end an episode."""
    return states[..., 0].abs() > 1


gym.register("Tightrope-v0", entry_point=Tightrope, max_episode_steps=100)
