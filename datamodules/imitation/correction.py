"""The DataModule of CAT, which adds distorted sequences and turns their corrections into expert data."""

from collections.abc import Callable
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from datamodules.envs import Task
from datamodules.envs.env_pool import EnvPool
from datamodules.envs.episode import Episode
from datamodules.envs.evaluation import run_evaluation_episodes
from datamodules.imitation.datamodule import ImitationDataModule
from datamodules.imitation.distortion import DistortedActionTask, DistortedSequences
from datamodules.imitation.rollouts import RolloutSource
from datamodules.runtime.errors import UserError, validate_range

MAX_CONSECUTIVE_FAILURES = 1000

type ActionFunction = Callable[[Tensor, torch.Generator], Tensor]


class CorrectionDataModule(ImitationDataModule):
    """Adds rollouts along distorted demonstrations. The steps of all rollouts count toward ``steps``.

    Args:
        task: The task whose environments the agent acts in.
        steps: The training budget of both stages, in environment steps over all environments.
        distortion: The half-width σ of the uniform noise on each action, whose range is [−1, 1].
        sequence_count: The number of distorted sequences for training, over all demonstrations.
        success_margin: The fraction of its demonstration's absolute return that a successful sequence may
            lose. It also must not terminate, unless its demonstration does. The task's own ``is_success``
            takes precedence.
        evaluation_sequences: The number of held-out distorted sequences in each evaluation.

    Attributes:
        generated_pairs: The latest rows [s, a] of successful generated episodes.
    """

    def __init__(
        self,
        task: Task,
        steps: int,
        distortion: float = 0.3,
        sequence_count: int = 497,
        success_margin: float = 0.2,
        evaluation_sequences: int = 100,
        **kwargs: Any,
    ) -> None:
        super().__init__(task, steps, **kwargs)
        validate_range(0, 2, distortion=distortion)
        validate_range(0, success_margin=success_margin)
        validate_range(1, sequence_count=sequence_count, evaluation_sequences=evaluation_sequences)
        if any(demonstration.seed is None for demonstration in self.demonstrations):
            raise UserError(f"CAT replays each demonstration from its seed, which {self.dataset_id} lacks.")
        self.sequences = DistortedSequences(
            self.demonstrations, distortion, sequence_count, success_margin, self.seed
        )
        self.evaluation_sequences = evaluation_sequences

    def list_rollout_tasks(self) -> dict[RolloutSource, Task]:
        return super().list_rollout_tasks() | {
            RolloutSource.CORRECTION: self._make_distorted_task(has_random_start=True),
            RolloutSource.GENERATION: self._make_distorted_task(has_random_start=False),
        }

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self.sequences.start_limits, self.sequences.replayed_step_count = {}, 0
            self.consecutive_failure_count = 0
            self.generated_pairs = np.empty(
                (0, self.spec.observation_shape[0] + self.spec.actions), np.float32
            )
        super().setup(stage)

    def get_expert_pairs(self) -> np.ndarray:
        """Return the corrector's pairs for a rollout in the plain task, and else the demonstrations'."""
        return self.generated_pairs if self.source is RolloutSource.TASK else super().get_expert_pairs()

    def record_episodes(self, episodes: list[Episode]) -> None:
        """Keep the pairs of each successful generated episode."""
        super().record_episodes(episodes)
        for episode in episodes if self.source is RolloutSource.GENERATION else ():
            if episode.is_success:
                pairs = np.hstack([self._get_states(episode)[:-1], np.array(episode.actions)])
                self.generated_pairs = np.concatenate([self.generated_pairs, pairs])[-self.max_capacity :]
            self.consecutive_failure_count = 0 if episode.is_success else self.consecutive_failure_count + 1
            if self.consecutive_failure_count >= MAX_CONSECUTIVE_FAILURES:
                raise UserError(
                    f"The corrector failed on {MAX_CONSECUTIVE_FAILURES:,} consecutive sequences. Increase "
                    "model.correction_iterations or data.success_margin, or reduce data.distortion."
                )

    def evaluate_sequences(self, select_actions: ActionFunction) -> list[Tensor]:
        """Run the same held-out sequences on every call, and return the states of each successful one.

        Args:
            select_actions: Maps observations [a′, s] and a generator to actions.
        """
        policy = _FunctionPolicy(self.replay_buffer.device, select_actions)
        task, episode_count = self._make_distorted_task(has_random_start=False), self.evaluation_sequences
        with closing(EnvPool(task, episode_count)) as env_pool:
            episodes = run_evaluation_episodes(
                policy, env_pool, episode_count, self.seed, env_steps=0, seed_purpose="correction"
            )
        assert episodes is not None
        return [torch.from_numpy(self._get_states(episode)) for episode in episodes if episode.is_success]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "generated_pairs": torch.from_numpy(self.generated_pairs.copy()),
            "consecutive_failure_count": self.consecutive_failure_count,
            "start_limits": dict(self.sequences.start_limits),
            "replayed_step_count": self.sequences.replayed_step_count,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.sequences.start_limits = dict(state_dict["start_limits"])
        super().load_state_dict(state_dict)
        self.sequences.replayed_step_count = state_dict["replayed_step_count"]  # without the resume's replays
        self.generated_pairs = state_dict["generated_pairs"].numpy().copy()
        self.consecutive_failure_count = state_dict["consecutive_failure_count"]

    def _make_distorted_task(self, has_random_start: bool) -> Task:
        return DistortedActionTask(self.task.name, self.task, self.sequences, has_random_start)

    def _get_states(self, episode: Episode) -> np.ndarray:
        return np.array(episode.states)[:, self.spec.actions :]


class _FunctionPolicy(NamedTuple):
    device: torch.device
    select_actions: ActionFunction

    def act_for_evaluation(self, observations: Tensor, rng: torch.Generator, policy_states: Any) -> Tensor:
        return self.select_actions(observations, rng)
