"""Ends each rollout at its first step whose uncertainty reaches a threshold (MACURA, arXiv 2405.19014)."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from datamodules.replay.batches import TransitionBatch
from datamodules.runtime.errors import validate_range
from modules.world.rollouts import make_step_transitions, select_transitions
from modules.world.simulator import Policy
from modules.world.uncertainty import MeasuredDynamics

THRESHOLD_HISTORY_LENGTH = 2000
"""The number of refits over which the threshold κ is averaged."""


@dataclass(frozen=True)
class TruncationSettings:
    """The threshold κ at which an uncertainty measure ends a rollout.

    Args:
        max_length: The maximum length of a rollout, unless the scheduled length is larger.
        threshold_quantile: The quantile ζ of the uncertainty of the rollouts' first steps.
        threshold_scale: The factor ξ. κ is ξ times the mean of that quantile over the last 2,000 refits.
        match_length: Whether κ is instead set at each refit, so that the rollouts store exactly as many
            transitions as they would at the scheduled length.
    """

    max_length: int = 10
    threshold_quantile: float = 0.95
    threshold_scale: float = 1.0
    match_length: bool = False

    def __post_init__(self) -> None:
        validate_range(1, 1000, max_length=self.max_length)
        validate_range(0, 1, threshold_quantile=self.threshold_quantile)
        validate_range(0, 1e12, threshold_scale=self.threshold_scale)

    def get_max_length(self, scheduled_length: int) -> int:
        """Return the length limit. A ``scheduled_length`` of 0 disables the direction."""
        return scheduled_length and max(scheduled_length, self.max_length)


class RolloutTruncation(nn.Module):
    """The threshold of one direction's rollouts, whose history is part of the agent's ``state_dict``."""

    quantile_history: Tensor
    refit_count: Tensor
    threshold: Tensor

    def __init__(self, settings: TruncationSettings, backward: bool = False) -> None:
        super().__init__()
        self.settings, self.is_backward = settings, backward
        self.register_buffer("quantile_history", torch.zeros(THRESHOLD_HISTORY_LENGTH))
        self.register_buffer("refit_count", torch.tensor(0))
        self.register_buffer("threshold", torch.tensor(0.0))

    def update_threshold(self, first_uncertainties: Tensor) -> None:
        """Add the ζ-quantile of the finite ``first_uncertainties`` to the history, and recompute κ."""
        finite_values = first_uncertainties.where(first_uncertainties.isfinite(), torch.nan)
        refit_count, history = int(self.refit_count.add_(1)), self.quantile_history
        history[(refit_count - 1) % len(history)] = finite_values.nanquantile(
            self.settings.threshold_quantile
        )
        self.threshold.copy_(self.settings.threshold_scale * history[:refit_count].mean())

    def generate_steps(
        self,
        states: Tensor,
        scheduled_length: int,
        policy: Policy,
        dynamics: MeasuredDynamics,
        is_terminal: Callable[[Tensor], Tensor],
        discount: float,
    ) -> list[TransitionBatch]:
        """Like ``generate_rollout_steps``, but end a row at its first step with u ≥ κ, and omit that step."""
        steps: list[TransitionBatch] = []
        step_peaks: list[Tensor] = []  # the largest u of each row's rollout so far
        peaks = states.new_full((len(states),), -torch.inf)
        self.threshold.fill_(torch.inf)
        while len(steps) < self.settings.get_max_length(scheduled_length) and len(states):
            actions = policy(states)
            rewards, predicted_states, uncertainties = dynamics(states, actions)
            transitions, continues = make_step_transitions(
                states, actions, rewards, predicted_states, is_terminal, discount, self.is_backward
            )
            peaks = peaks.maximum(uncertainties.nan_to_num(nan=torch.finfo(peaks.dtype).max))
            steps.append(transitions)
            step_peaks.append(peaks)

            if not self.settings.match_length and len(steps) == 1:
                self.update_threshold(uncertainties)
            elif self.settings.match_length and len(steps) >= scheduled_length:
                # Further steps can only lower κ, so the rows that have reached it need no more simulation.
                kept_count = sum(map(len, step_peaks[:scheduled_length]))
                self.threshold.copy_(torch.cat(step_peaks).kthvalue(kept_count).values)
            continues &= peaks < self.threshold
            states, peaks = predicted_states[continues], peaks[continues]

        masks = self._compute_storage_masks(step_peaks, scheduled_length) if steps else []
        return [select_transitions(step, mask) for step, mask in zip(steps, masks, strict=True)]

    def _compute_storage_masks(self, step_peaks: list[Tensor], scheduled_length: int) -> list[Tensor]:
        """Return, for each of ``step_peaks``, the mask of the transitions to store."""
        if not self.settings.match_length:
            return [peaks < self.threshold for peaks in step_peaks]
        # Of equal peaks, the stable sort prefers the earlier step, so each rollout keeps a prefix.
        sorted_peaks, order = torch.cat(step_peaks).sort(stable=True)
        kept_count = sum(map(len, step_peaks[:scheduled_length]))
        self.threshold.copy_(sorted_peaks[kept_count - 1])
        is_kept = torch.zeros_like(order, dtype=torch.bool).index_fill_(0, order[:kept_count], True)
        return list(is_kept.split([len(peaks) for peaks in step_peaks]))
