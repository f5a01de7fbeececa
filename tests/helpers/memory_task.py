"""A pixel task that only a policy with a recurrent state can solve."""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch

from datamodules import EnvSpec, Task
from datamodules.envs.episode import Episode, PolicyState

EPISODE_STEPS = 6


@dataclass(frozen=True)
class MemoryTask(Task):
    """The first frame is black or white (cue = −1 or 1), later frames are gray, and the reward is cue · a."""

    name: str = "memory"
    image_size: int = 64

    def make_env(self, training):
        return MemoryEnv(self.get_spec().observation_shape)

    def get_spec(self):
        shape = (3, self.image_size, self.image_size)
        return EnvSpec(shape, actions=1, discrete=False, time_limit=EPISODE_STEPS)


class MemoryEnv(gym.Env):
    def __init__(self, frame_shape):
        self.frame_shape = frame_shape

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.step_count = self.np_random.choice([-1, 1]), 0
        return np.full(self.frame_shape, 255 * (self.cue > 0), np.uint8), {}

    def step(self, action):
        self.step_count += 1
        frame = np.full(self.frame_shape, 128, np.uint8)
        return frame, float(self.cue * action[0]), False, self.step_count == EPISODE_STEPS, {}


def compute_memory_score(agent, clears_state=False, episode_count=100):
    """Return the mean evaluation return over steps 2 to 6: at most 5, and 0 in expectation without memory.

    If ``clears_state``, the agent receives an empty ``PolicyState`` on every step.
    """
    task, rng = MemoryTask(image_size=agent.spec.observation_shape[-1]), torch.Generator().manual_seed(0)
    episodes = [Episode(task.make_env(training=False), seed) for seed in range(episode_count)]
    for _ in range(EPISODE_STEPS):
        observations = torch.from_numpy(np.stack([episode.observation for episode in episodes]))
        policy_states = [PolicyState() if clears_state else episode.policy_state for episode in episodes]
        actions = agent.act(observations, rng, False, policy_states)
        for episode, action in zip(episodes, actions.numpy(), strict=True):
            episode.step(action)
    returns = np.array([sum(episode.rewards[1:]) for episode in episodes])
    cues = np.array([episode.env.cue for episode in episodes])
    return np.mean([returns[cues == cue].mean() for cue in (-1, 1)])  # a constant action scores exactly 0
