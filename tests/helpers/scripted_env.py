"""A Gymnasium environment with configurable spaces and outputs."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from datamodules import GymTask

ENV_ID = "tests.helpers.scripted_env:Scripted-v0"
EPISODE_LENGTH = 6
VECTOR = spaces.Box(-1, 1, (3,), np.float32)
IMAGE = spaces.Box(0, 255, (40, 48, 3), np.uint8)


class ScriptedEnv(gym.Env):
    """Returns samples of ``observation_space`` and a reward of 2, and records its actions.

    Args:
        overrides: Replaces outputs of the step ``override_step``, by name. Step 0 is the reset.
        seeded: Whether the observations depend on the seed alone.
    """

    def __init__(
        self, observation_space=VECTOR, action_space=VECTOR, overrides=None, override_step=4, seeded=True
    ):
        self.observation_space, self.action_space = observation_space, action_space
        self.overrides, self.override_step, self.seeded = overrides or {}, override_step, seeded

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed if self.seeded else None)
        self.actions = []
        return self.get_outputs()[0], {}

    def step(self, action):
        self.actions.append(action)
        return self.get_outputs()

    def get_outputs(self):
        outputs = {
            "observation": self.observation_space.sample(),
            "reward": 2.0,
            "terminated": False,
            "truncated": len(self.actions) == EPISODE_LENGTH,
            "info": {},
        }
        if len(self.actions) == self.override_step:
            outputs |= self.overrides
        return tuple(outputs.values())


def make_task(observation_space=VECTOR, action_space=VECTOR, env_options=None, **task_options):
    options = {"observation_space": observation_space, "action_space": action_space} | (env_options or {})
    return GymTask(ENV_ID, options, **task_options)


gym.register("Scripted-v0", ScriptedEnv)
gym.register("ScriptedDict-v0", ScriptedEnv, kwargs={"observation_space": spaces.Dict(eye=IMAGE, arm=VECTOR)})
