"""A fitted ensemble as a simulator."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from modules.acceleration.cpu_backend import apply_in_chunks
from modules.world.ensemble import Ensemble
from modules.world.gaussian import sample_normal_like

Policy = Callable[[Tensor], Tensor]
"""Maps states [N, O] to actions [N, A]."""

Dynamics = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps states [N, O] and actions [N, A] to rewards [N] and next states [N, O], or previous if backward."""


class EnsembleSimulator:
    """Predicts transitions with a copy of an ensemble's current elites, without gradients.

    Args:
        ensemble: A forward or backward ensemble.
        rng: The generator for the choice of members and for their noise.
        stochastic: Whether to sample a member's Gaussian. Otherwise its mean is used.
    """

    def __init__(self, ensemble: Ensemble, rng: torch.Generator, stochastic: bool = True) -> None:
        self.ensemble, self.rng, self.stochastic = ensemble, rng, stochastic
        self.elite_parameters, self.elite_count = ensemble.get_elite_parameters(), ensemble.settings.elites

    def step(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Predict each row of ``states`` and ``actions`` with one uniformly sampled elite."""
        return self._decode_outputs(states, self._predict_by_random_elites(states, actions))

    def step_with_variance(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Like :meth:`step`, and also return the variance that each row's elite predicts for the state."""
        predictions = self._predict_by_random_elites(states, actions, append_log_variance=True)
        outputs, log_variances = predictions.chunk(2, dim=-1)
        return *self._decode_outputs(states, outputs), log_variances[:, 1:].exp()

    def step_per_member(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Predict ``states[i]`` and ``actions[i]`` with elite i. The shapes are [elites, N, ...]."""
        inputs = torch.cat([states, actions], -1)
        return self._decode_outputs(states, self._predict_outputs(inputs, self.stochastic))

    def step_mean(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Predict with the average of the elites' means."""
        inputs = torch.cat([states, actions], -1).expand(self.elite_count, -1, -1)
        return self._decode_outputs(states, self._predict_outputs(inputs, stochastic=False).mean(0))

    def _predict_by_random_elites(
        self, states: Tensor, actions: Tensor, append_log_variance: bool = False
    ) -> Tensor:
        inputs = torch.cat([states, actions], -1)
        inputs = functional.pad(inputs, (0, 0, 0, -len(inputs) % self.elite_count))
        # Permute the rows and reshape to [elite_count, N / elite_count, features], so that all elites run
        # in one bmm.
        permutation = torch.randperm(len(inputs), generator=self.rng, device=inputs.device)
        member_inputs = inputs.index_select(0, permutation).unflatten(0, (self.elite_count, -1))
        outputs = self._predict_outputs(member_inputs, self.stochastic, append_log_variance).flatten(0, 1)
        return outputs.new_empty(outputs.shape).index_copy_(0, permutation, outputs)[: len(states)]

    @torch.no_grad()
    def _predict_outputs(self, inputs: Tensor, stochastic: bool, append_log_variance: bool = False) -> Tensor:
        def predict_chunk(chunk: Tensor) -> Tensor:
            outputs, log_variance = self.ensemble(chunk, self.elite_parameters)
            if stochastic:
                outputs = outputs.addcmul((log_variance / 2).exp(), sample_normal_like(outputs, self.rng))
            return torch.cat([outputs, log_variance], -1) if append_log_variance else outputs

        return apply_in_chunks(predict_chunk, inputs)

    def _decode_outputs(self, states: Tensor, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """Convert ``outputs``, which are (r, s′ − s), to rewards and predicted states."""
        return outputs[..., 0], states.add(outputs[..., 1:], alpha=-1 if self.ensemble.is_backward else 1)
