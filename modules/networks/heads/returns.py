"""Parameterizations of the return by the outputs of a Q head, [..., atoms], with their targets and losses."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class CategoricalReturn:
    """The outputs are logits over evenly spaced atoms on [−max_return, max_return] (C51)."""

    max_return: float

    def compute_expected_return(self, outputs: Tensor) -> Tensor:
        """Return the mean of the distribution whose logits are ``outputs``."""
        return outputs.softmax(-1) @ self._make_support(outputs)

    def compute_target(self, reward: Tensor, discount: Tensor, next_outputs: Tensor) -> Tensor:
        """Project ``reward`` + ``discount`` · Z onto the support, where Z has the logits ``next_outputs``."""
        support = self._make_support(next_outputs)
        values = reward[:, None] + discount[:, None] * support
        return project_onto_support(values, next_outputs.softmax(-1), support)

    def compute_loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Return the cross-entropy of the logits ``outputs`` for the probabilities ``target``, [N]."""
        return -(target * outputs.log_softmax(-1)).sum(-1)

    def compute_divergence(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Return KL(``target`` ‖ softmax(``outputs``)), [N], with ``target`` clamped to at least 1e-6."""
        clamped_target = target.clamp(1e-6, 1)
        return (clamped_target * (clamped_target.log() - outputs.log_softmax(-1))).sum(-1)

    def _make_support(self, outputs: Tensor) -> Tensor:
        return torch.linspace(
            -self.max_return, self.max_return, outputs.shape[-1], dtype=outputs.dtype, device=outputs.device
        )


class ScalarReturn:
    """The single output is the expected return. The interface is that of :class:`CategoricalReturn`."""

    def compute_expected_return(self, outputs: Tensor) -> Tensor:
        return outputs.squeeze(-1)

    def compute_target(self, reward: Tensor, discount: Tensor, next_outputs: Tensor) -> Tensor:
        return reward + discount * self.compute_expected_return(next_outputs)

    def compute_loss(self, outputs: Tensor, target: Tensor) -> Tensor:
        """Return the Huber loss between ``outputs`` and ``target``, [N]."""
        return functional.huber_loss(self.compute_expected_return(outputs), target, reduction="none")

    def compute_divergence(self, outputs: Tensor, target: Tensor) -> Tensor:
        return self.compute_loss(outputs, target)


def project_onto_support(values: Tensor, probabilities: Tensor, support: Tensor) -> Tensor:
    """Split the ``probabilities`` of ``values``, [N, atoms], between the two nearest atoms of ``support``."""
    distances = (values.clamp(support[0], support[-1]).unsqueeze(1) - support.unsqueeze(1)).abs()
    return (functional.relu(1 - distances / (support[1] - support[0])) * probabilities.unsqueeze(1)).sum(-1)
