"""Runs a policy without exploration, and summarizes its episodes."""

from collections.abc import Callable, Sequence
from statistics import fmean, pstdev
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from datamodules.envs.env_pool import EnvPool
from datamodules.envs.episode import Episode, PolicyState
from datamodules.runtime.seeding import derive_seed, make_generator

MAX_PARALLEL_EPISODES = 100


class EvaluatedPolicy(Protocol):
    """The interface that evaluation requires of an agent."""

    @property
    def device(self) -> torch.device: ...

    def act_for_evaluation(
        self, observations: Tensor, rng: torch.Generator, policy_states: Sequence[PolicyState]
    ) -> Tensor: ...


def run_evaluation_episodes(
    agent: EvaluatedPolicy,
    env_pool: EnvPool,
    episode_count: int,
    seed: int,
    env_steps: int,
    should_stop: Callable[[], bool] = bool,
    seed_purpose: str = "evaluation",
) -> list[Episode] | None:
    """Run complete episodes with batched inference. Return them, or None if aborted.

    An episode's initial state depends only on ``seed``, ``env_steps`` and its index.

    Args:
        agent: The agent, which acts without exploration.
        env_pool: The environments.
        episode_count: The number of episodes.
        seed: The seed of the run.
        env_steps: The training step at which the agent is evaluated.
        should_stop: Called before each step. If it returns true, the evaluation is aborted.
        seed_purpose: Episodes with another purpose have independent seeds.
    """
    rng = make_generator(agent.device, seed, seed_purpose, env_steps)
    episodes: list[Episode] = []
    for first_index in range(0, episode_count, MAX_PARALLEL_EPISODES):
        indices = range(first_index, min(first_index + MAX_PARALLEL_EPISODES, episode_count))
        policy_states = {index: PolicyState() for index in indices}
        seeds = {index: derive_seed(seed, seed_purpose, env_steps, index) for index in indices}
        observations = env_pool.start_episodes(seeds)
        while observations:
            if should_stop():
                return None
            batch = torch.from_numpy(np.stack(list(observations.values()))).to(agent.device)
            actions = agent.act_for_evaluation(batch, rng, [policy_states[index] for index in observations])
            actions_by_episode = dict(zip(observations, actions.cpu().numpy(), strict=True))
            for index, action in actions_by_episode.items():
                policy_states[index].previous_action = action
            observations = env_pool.step(actions_by_episode)
        episodes += env_pool.finish_episodes().values()
    return episodes


def summarize_episodes(episodes: Sequence[Episode], prefix: str) -> dict[str, float]:
    """Return the metrics of ``episodes``, named ``prefix/NAME``."""
    returns = [episode.episode_return for episode in episodes]
    summary = {"return": fmean(returns), "return_std": pstdev(returns)}
    if any(episode.is_success is not None for episode in episodes):
        summary["success"] = fmean(bool(episode.is_success) for episode in episodes)
    if physics_error_count := sum(episode.physics_error for episode in episodes):
        summary["physics_errors"] = physics_error_count
    return {f"{prefix}/{name}": value for name, value in summary.items()}
