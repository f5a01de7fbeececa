"""An unstable toy task, Minari datasets of its expert, and small imitation runs."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from minari.storage import get_dataset_path

from datamodules import EnvSpec, Task

DATASET_ID = "unstable/expert-v0"


class UnstableEnv(gym.Env):
    """s′ = ``growth``·s + 0.2·a for 30 steps, with reward 1. It terminates at |s| > 1."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    total_step_count = 0

    def __init__(self, growth=1.2):
        self.growth = growth

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.step_count = self.np_random.uniform(-0.1, 0.1, 1), 0
        return self.state.astype(np.float32), {}

    def step(self, action):
        assert abs(action[0]) <= 1 and abs(self.state[0]) <= 1 and self.step_count < 30
        self.state, self.step_count = self.growth * self.state + 0.2 * action, self.step_count + 1
        UnstableEnv.total_step_count += 1
        return self.state.astype(np.float32), 1.0, bool(abs(self.state[0]) > 1), self.step_count == 30, {}


@dataclass(frozen=True)
class UnstableTask(Task):
    name: str = "unstable"
    growth: float = 1.2

    def make_env(self, training):
        return UnstableEnv(self.growth)

    def get_spec(self):
        return EnvSpec((1,), actions=1, discrete=False, time_limit=30)


@pytest.fixture
def dataset_path(tmp_path, monkeypatch):
    """Write ``DATASET_ID`` under a temporary root, and return its data directory."""
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return write_dataset(DATASET_ID)


def write_dataset(dataset_id, seeds=(0, 1, 2), action_bounds=(-1, 1), has_seeds=True):
    """Write episodes of the expert a = −2s, in the units of ``action_bounds``. Return the data directory."""
    path, env, (low, high) = get_dataset_path(dataset_id) / "data", UnstableEnv(), action_bounds
    path.mkdir(parents=True)
    storage = MinariStorage.new(path, env.observation_space, gym.spaces.Box(low, high, (1,)))
    for seed in seeds:
        states = [env.reset(seed=seed)[0]]
        for _ in range(30):
            states.append(env.step(-2 * states[-1])[0])
        episode = EpisodeBuffer(
            seed=seed if has_seeds else None,
            observations=np.array(states),
            actions=(high + low) / 2 + (high - low) / 2 * -2 * np.array(states[:-1]),
            rewards=np.ones(30),
            terminations=np.zeros(30, bool),
            truncations=np.arange(30) == 29,
            infos={},
        )
        storage.update_episodes([episode])
    return path
