"""Stored and untrained policies, and a scripted environment, for the tests of export and evaluate."""

import gymnasium as gym
import numpy as np

from benchmarks.policy import Policy
from datamodules.envs.registry import find_task
from tests.helpers.paths import FORMAT1_FIXTURES


def get_stored_run(name):
    return str(FORMAT1_FIXTURES / "finished" / name / "seed1")


def make_policy(make_agent, task, **env_options):
    """Return the policy of the untrained ``make_agent(spec)`` on ``task``."""
    task_type, name = find_task(task)
    agent = make_agent(task_type(name, **env_options).get_spec())
    settings = {"agent": type(agent).__name__, "task": task, "seed": 1, "steps": 0, "env": env_options}
    return Policy(agent, settings, trust=True, has_all_networks=True)


class CountingEnv(gym.Env):
    """Step n has reward 10·n. At step 3 the episode ends as ``ending`` says."""

    observation_space = gym.spaces.Box(-9, 9, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, ending):
        self.ending, self.episode_count = ending, 0

    def reset(self, *, seed=None, options=None):
        self.step_count, self.episode_count = 0, self.episode_count + 1
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.step_count += 1
        ending = self.ending if self.step_count == 3 else None
        if ending == "interrupt" and self.episode_count == 2:
            raise KeyboardInterrupt
        is_truncated = ending not in (None, "terminated")
        info = {"physics_error": ending == "physics_error"}
        return (
            np.float32([self.step_count]),
            10.0 * self.step_count,
            ending == "terminated",
            is_truncated,
            info,
        )


gym.register("CountingEpisode-v0", CountingEnv)
