"""The DataModule of on-policy imitation: one batch is one agent step in each of several environments."""

from statistics import fmean
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from datamodules.datamodule import ReplayDataModule
from datamodules.envs import Task
from datamodules.envs.episode import Episode
from datamodules.imitation.demonstrations import (
    Demonstration,
    compute_demonstrations_sha256,
    record_random_demonstrations,
    validate_demonstrations,
)
from datamodules.imitation.minari_reader import format_export_hint, read_demonstrations
from datamodules.imitation.rollouts import Rollout, RolloutCollector, RolloutSource
from datamodules.replay.buffer import ReplayBuffer
from datamodules.runtime.errors import UserError, validate_range
from datamodules.runtime.profiling import time_phase
from datamodules.runtime.seeding import derive_seed, make_generator
from datamodules.step import ActingPolicy, StepContext

RANDOM_DEMONSTRATIONS = "random"
"""The value of ``demonstrations`` for smoke tests. It is not a valid dataset id."""


class RolloutPolicy(Protocol):
    """The interface that :class:`ImitationDataModule` requires of an agent."""

    rollout_steps: int

    def select_rollout_source(self) -> RolloutSource: ...

    def sample_actions(self, source: RolloutSource, observations: Tensor, rng: torch.Generator) -> Tensor: ...


class ImitationDataModule(ReplayDataModule):
    """Holds demonstrations, and collects on-policy rollouts without the task's rewards.

    Args:
        task: The task whose environments the agent acts in.
        steps: The training budget, in environment steps over all environments.
        seed: The seed for episodes, actions and minibatches.
        demonstrations: The id of a local Minari dataset, which ``roundtrip export RUN --minari ID`` writes.
            ``random`` uses three short episodes of random actions instead, for a smoke test.
        demonstration_count: The number of episodes to use, from the start of the dataset. None uses all.
        demonstrations_sha256: The hash that those episodes must have. A run records it.
        env_count: The number of environments that are stepped with one call of the policy.
        warmup: It must be 0, since an on-policy method cannot learn from random actions.
        capacity: The maximum number of corrected state-action pairs that CAT keeps as its expert's.

    Attributes:
        source: The source of the latest batch.
        rollout: The rollout that the latest batch has completed, if any.
    """

    def __init__(
        self,
        task: Task,
        steps: int,
        seed: int = 1,
        demonstrations: str | None = None,
        demonstration_count: int | None = None,
        demonstrations_sha256: str | None = None,
        env_count: int = 16,
        warmup: int = 0,
        capacity: int = 16_384,
    ) -> None:
        super().__init__(task, steps, seed, warmup, capacity)
        validate_range(1, demonstration_count=demonstration_count, env_count=env_count)
        if warmup:
            raise UserError(f"data.warmup must be 0 for an on-policy method, not {warmup}.")
        if self.spec.pixels or self.spec.discrete:
            raise UserError("Imitation needs states and continuous actions.")
        self.env_count, self.steps_per_batch = env_count, env_count * self.spec.env_steps_per_action
        if steps % self.steps_per_batch:
            raise UserError(
                f"steps must be a multiple of {self.steps_per_batch}, for data.env_count={env_count}: "
                f"try {steps + -steps % self.steps_per_batch} for {steps}."
            )
        self.agent_steps = steps // self.steps_per_batch  # the number of batches
        self.dataset_id = demonstrations
        self.sha256: str | None = None
        self.demonstrations: list[Demonstration] = []
        if demonstrations == RANDOM_DEMONSTRATIONS:
            self.demonstrations = record_random_demonstrations(task, demonstration_count or 3, max_steps=6)
        elif demonstrations is not None:
            self._load_dataset(demonstrations, demonstration_count, demonstrations_sha256)
        self.collectors: dict[RolloutSource, RolloutCollector] = {}
        self.source = RolloutSource.TASK
        self.rollout: Rollout | None = None

    @staticmethod
    def require_dataset_id(dataset_id: str | None) -> None:
        """Raise ``UserError`` if ``dataset_id`` is None. Only training needs it, unlike timing an update."""
        if dataset_id is None:
            raise UserError(
                f"Imitation requires a Minari dataset: set --data.demonstrations NAME-v0. "
                f"{format_export_hint('NAME-v0')}"
            )

    def get_resolved_options(self) -> dict[str, Any]:
        return {"demonstrations_sha256": self.sha256}

    def is_interval_boundary(self, period: int) -> bool:
        return self.env_steps % period < self.steps_per_batch

    def get_expert_pairs(self) -> np.ndarray:
        """Return the rows [s, a] that the policy of the latest batch imitates."""
        return np.concatenate([np.hstack([each.states[:-1], each.actions]) for each in self.demonstrations])

    def list_rollout_tasks(self) -> dict[RolloutSource, Task]:
        """Return the task of each source."""
        return {RolloutSource.TASK: self.task}

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self._is_fitting, self.is_dev_run = stage == "fit", bool(vars(self.trainer)["fast_dev_run"])
        if not self._is_fitting:
            return
        self.require_dataset_id(self.dataset_id)
        # It stays empty: a StepContext takes its device from it.
        self.replay_buffer = ReplayBuffer(self.spec, 64, self.trainer.strategy.root_device)
        self.env_steps = self.physics_error_count = 0
        self.source, self.rollout = RolloutSource.TASK, None
        self.collectors = {
            source: RolloutCollector(
                [task.make_env(training=True) for _ in range(self.env_count)], derive_seed(self.seed, source)
            )
            for source, task in self.list_rollout_tasks().items()
        }

    def teardown(self, stage: str) -> None:
        for collector in self.collectors.values() if stage == "fit" else ():
            collector.close_envs()

    @time_phase("simulation")
    def collect_step(self, policy: ActingPolicy) -> StepContext:
        """Step each environment of the current source with an action that ``policy`` samples."""
        agent, env_step, device = cast(RolloutPolicy, policy), self.env_steps, self.replay_buffer.device
        if not self.collectors[self.source].step_count:
            self.source = agent.select_rollout_source()
        collector = self.collectors[self.source]
        with time_phase("acting"):
            observations = torch.from_numpy(collector.observations[-1]).to(device)
            rng = make_generator(device, self.seed, "act", env_step)
            actions = agent.sample_actions(self.source, observations, rng).cpu().numpy()
        episodes = collector.step_envs(actions)
        self.env_steps += self.steps_per_batch
        self.rollout = collector.finish_rollout() if collector.step_count == agent.rollout_steps else None
        self.record_episodes(episodes)
        is_task_end = episodes and self.source is RolloutSource.TASK
        mean_return = fmean(episode.episode_return for episode in episodes) if is_task_end else None
        return StepContext(env_step, 0, mean_return, self.replay_buffer, self.seed)

    def record_episodes(self, episodes: list[Episode]) -> None:
        """Process the ``episodes`` of ``self.source`` that the latest batch has ended."""
        self.physics_error_count += sum(episode.physics_error for episode in episodes)

    def state_dict(self) -> dict[str, Any]:
        return {
            "env_steps": self.env_steps,
            "physics_error_count": self.physics_error_count,
            "demonstrations_sha256": self.sha256,
            "source": self.source.value,
            "collectors": {source.value: each.state_dict() for source, each in self.collectors.items()},
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.env_steps, self.physics_error_count = state_dict["env_steps"], state_dict["physics_error_count"]
        if not self._is_fitting:
            return
        if state_dict["demonstrations_sha256"] != self.sha256:
            raise UserError(f"The checkpoint was trained on other episodes than those in {self.dataset_id}.")
        if self.env_steps > self.steps:
            raise UserError(f"The checkpoint is at step {self.env_steps}, which exceeds steps={self.steps}.")
        self.source = RolloutSource(state_dict["source"])
        for source, collector in self.collectors.items():
            collector.load_state_dict(state_dict["collectors"][source])

    def _load_dataset(self, dataset_id: str, episode_count: int | None, expected_sha256: str | None) -> None:
        self.demonstrations = read_demonstrations(dataset_id, self.spec, episode_count)
        self.sha256 = compute_demonstrations_sha256(self.demonstrations)
        if expected_sha256 not in (None, self.sha256):
            raise UserError(
                f"The episodes in {dataset_id} differ from data.demonstrations_sha256. Restore the dataset, "
                "or start a new run with --data.demonstrations_sha256 null."
            )
        validate_demonstrations(self.demonstrations, self.task, dataset_id)
