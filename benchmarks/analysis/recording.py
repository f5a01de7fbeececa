"""Records a policy's episodes with every observation and the environment's own rewards."""

from collections.abc import Generator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import batched
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmarks.policy import Policy
from datamodules import Task
from datamodules.envs.episode import Episode
from datamodules.envs.validation import convert_reward
from datamodules.runtime.seeding import derive_seed, make_generator


@dataclass
class Recording:
    """An episode of T steps from ``reset(seed=seed)``. It is truncated unless it is ``terminated``.

    ``observations`` has T + 1 entries. ``rewards`` are not clipped. ``has_policy_state`` is whether the
    agent stored tensors between steps.
    """

    seed: int
    observations: list[np.ndarray] = field(default_factory=list)
    actions: list[np.ndarray] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False
    has_policy_state: bool = False


def record_episodes(
    policy: Policy,
    task: Task,
    seed: int,
    episode_count: int,
    max_steps: int | None = None,
    batch_size: int = 1,
) -> Generator[Recording]:
    """Yield episodes that start from the initial states of ``evaluate``, in order.

    Args:
        policy: The policy, which acts without exploration.
        task: The task whose evaluation environment it acts in.
        seed: The seed from which each episode's seed is derived.
        episode_count: The number of episodes.
        max_steps: The number of agent steps after which an episode is truncated.
        batch_size: The number of episodes that run concurrently, with one call of the policy per step.
    """
    agent, env_steps = policy.agent, policy.settings["steps"]
    rng = make_generator(agent.device, seed, "evaluation", env_steps)
    with ExitStack() as stack:
        envs = [
            stack.enter_context(task.make_env(training=False)) for _ in range(min(batch_size, episode_count))
        ]
        for indices in batched(range(episode_count), batch_size):
            recordings = [Recording(derive_seed(seed, "evaluation", env_steps, index)) for index in indices]
            episodes = [
                Episode(_RecordSteps(env, each), each.seed)
                for env, each in zip(envs, recordings, strict=False)
            ]
            while running := [
                episode for episode in episodes if not episode.done and len(episode.actions) != max_steps
            ]:
                observations = torch.from_numpy(np.stack([episode.observation for episode in running])).to(
                    agent.device
                )
                actions = agent.act_for_evaluation(
                    observations, rng, [episode.policy_state for episode in running]
                )
                for episode, action in zip(running, actions.cpu().numpy(), strict=True):
                    episode.step(action)
            for recording, episode in zip(recordings, episodes, strict=True):
                recording.has_policy_state = bool(episode.policy_state)
                yield recording


def get_method_name(policy: Policy) -> str:
    """Return the name of the method that trained ``policy``, which labels its recordings and exports."""
    return str(policy.settings.get("variant") or policy.settings.get("method") or policy.settings["agent"])


class _RecordSteps(gym.Wrapper):
    """Appends to ``recording``. :class:`Episode` keeps no images, and only the rewards for learning."""

    def __init__(self, env: gym.Env, recording: Recording) -> None:
        super().__init__(env)
        self.recording = recording

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self.recording.observations.append(np.array(observation))
        return observation, info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not info.get("physics_error"):  # that step is not a real transition
            self.recording.observations.append(np.array(observation))
            self.recording.actions.append(action)
            self.recording.rewards.append(convert_reward(reward))
            self.recording.terminated = bool(terminated)
        return observation, reward, terminated, truncated, info
