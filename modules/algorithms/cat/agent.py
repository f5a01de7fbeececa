"""CAT and DAugGI: imitation of corrected, distorted demonstrations (Antotsiou et al., arXiv 2103.13887)."""

from collections.abc import Sequence
from typing import Any, cast

import torch

from datamodules import EnvSpec
from datamodules.envs.episode import Trajectory
from datamodules.imitation import CorrectionDataModule, RolloutSource
from datamodules.runtime.errors import validate_range
from modules.algorithms.cat.gail import GAIL
from modules.algorithms.cat.networks import Corrector


class CAT(GAIL):
    """Learns to correct distorted demonstrations, and then runs GAIL with the frozen corrector as its expert.

    Args:
        correction_iterations: The number of iterations of stage 1. Stage 2 takes the rest of the budget.
        action_penalty: The weight of the mean of (a − a′)² in the corrector's reward, for actions in [−1, 1].
    """

    datamodule_class = CorrectionDataModule
    schedule_options = "model.correction_iterations or model.rollout_steps"
    host_only_attributes = (*GAIL.host_only_attributes, "_correction_metrics")

    def __init__(
        self, spec: EnvSpec, correction_iterations: int = 3000, action_penalty: float = 0.1, **kwargs: Any
    ) -> None:
        super().__init__(spec, **kwargs)
        validate_range(1, correction_iterations=correction_iterations)
        validate_range(0, action_penalty=action_penalty)
        # The first iteration has one rollout, which trains only the discriminator.
        self.correction_rollout_count = 1 + (correction_iterations - 1) * self.policy_updates
        (state_dim,) = spec.observation_shape
        self.corrector = Corrector(state_dim, spec.actions, self.hidden_dim, self.initial_std, action_penalty)
        self._correction_metrics: dict[str, float] = {}

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self._correction_metrics = {}

    def select_rollout_source(self) -> RolloutSource:
        """Train the corrector, and then let it generate a rollout before each step of the new discriminator.

        The first generation continues until it has a successful episode.
        """
        data = self._get_correction_data()
        if not self._is_corrector_frozen():
            return RolloutSource.CORRECTION
        is_discriminator_due = data.collectors[RolloutSource.TASK].rollout_count % self.policy_updates == 0
        has_new_pairs = data.source is RolloutSource.GENERATION and len(data.generated_pairs) > 0
        return RolloutSource.GENERATION if is_discriminator_due and not has_new_pairs else RolloutSource.TASK

    def get_network_name(self, source: RolloutSource) -> str:
        return "imitator" if source is RolloutSource.TASK else "corrector"

    def count_rollouts_to_first_update(self) -> int:
        return self.correction_rollout_count + 1 + super().count_rollouts_to_first_update()

    def compute_diagnostics(
        self, trajectories: Sequence[Trajectory], rng: torch.Generator
    ) -> dict[str, float]:
        """Add the corrector's metrics, which are computed only once after it is frozen."""
        metrics = self._correction_metrics or self._evaluate_corrector()
        if self._is_corrector_frozen():
            self._correction_metrics = metrics
        replayed_step_count = self._get_correction_data().sequences.replayed_step_count
        metrics = metrics | {"replayed_steps": replayed_step_count * self.spec.env_steps_per_action}
        return super().compute_diagnostics(trajectories, rng) | metrics

    def _evaluate_corrector(self) -> dict[str, float]:
        """Run the same held-out sequences without and with correction."""
        data = self._get_correction_data()
        distorted = data.evaluate_sequences(lambda inputs, _: self.corrector.get_distorted_actions(inputs))
        corrected = data.evaluate_sequences(self.corrector.sample_actions)
        return self.compute_diversity("corrected", corrected) | {
            "success/distorted": len(distorted) / data.evaluation_sequences,
            "success/corrected": len(corrected) / data.evaluation_sequences,
        }

    def _is_corrector_frozen(self) -> bool:
        collector = self._get_correction_data().collectors[RolloutSource.CORRECTION]
        return collector.rollout_count >= self.correction_rollout_count

    def _get_correction_data(self) -> CorrectionDataModule:
        return cast(CorrectionDataModule, self._get_data())
