"""SimPLe at sizes for tests, and tasks in which a square moves horizontally."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np

from datamodules import EnvSpec, Task
from modules import SimPLe
from modules.algorithms.simple import PPOSettings, RoundSchedule, VideoModelSettings

FRAME_SIZE, SQUARE_SIZE, POSITION_COUNT, EPISODE_LENGTH = 16, 4, 4, 20

SMALL_MODEL = VideoModelSettings(
    channels=4,
    state_channels=2,
    blocks=2,
    posterior_channels=(4, 4),
    bits=16,
    prior_dim=4,
    reward_dim=4,
    annealing_updates=4,
)
SMALL_SETTINGS = {
    "batch_size": 2,
    "horizon": 3,
    "rollouts": 2,
    "rollout_length": 4,
    "filters": (4, 4),
    "hidden_dim": 8,
    "video_model": SMALL_MODEL,
    "ppo": PPOSettings(epochs=2, minibatch_length=2),
    "schedule": RoundSchedule(
        collection_steps=16, first_model_updates=5, model_updates=2, simulated_iterations=2
    ),
    "compile": False,
}


def make_small_simple(spec, **settings):
    """Build a small agent. ``settings`` override ``SMALL_SETTINGS``."""
    return SimPLe(spec, **SMALL_SETTINGS | settings)


@dataclass(frozen=True)
class SquareTask(Task):
    """If ``name`` is ``random``, the square ignores the action. If it is ``controlled``, it follows it."""

    def make_env(self, training):
        return SquareEnv(is_random=self.name == "random")

    def get_spec(self):
        return EnvSpec(
            (2, FRAME_SIZE, FRAME_SIZE), 2, discrete=True, frame_stack=2, time_limit=EPISODE_LENGTH
        )


class SquareEnv(gym.Env):
    """The square moves one position, with wraparound. Action 1 moves it right, for a reward of 1."""

    def __init__(self, is_random):
        self.is_random = is_random

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.step_count = self.np_random.integers(POSITION_COUNT), 0
        return draw_squares([self.position] * 2), {}

    def step(self, action):
        moves_right = self.np_random.integers(2) if self.is_random else action
        previous_position, self.position = self.position, self.position + 2 * moves_right - 1
        self.step_count += 1
        reward = 0.0 if self.is_random else float(action)
        observation = draw_squares([previous_position, self.position])
        return observation, reward, False, self.step_count == EPISODE_LENGTH, {}


def draw_squares(positions):
    """Return one frame for each of ``positions``."""
    frames = np.zeros((len(positions), FRAME_SIZE, FRAME_SIZE), np.uint8)
    for frame, position in zip(frames, positions, strict=True):
        left = position % POSITION_COUNT * SQUARE_SIZE
        frame[6 : 6 + SQUARE_SIZE, left : left + SQUARE_SIZE] = 255
    return frames
