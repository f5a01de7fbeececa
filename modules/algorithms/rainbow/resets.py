"""BBF's periodic resets of the networks and of the optimizer."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from datamodules.runtime.errors import validate_range
from modules.networks.reinitialization import shrink_and_perturb_
from modules.networks.representation import Representation


@dataclass(frozen=True)
class Resets:
    """The settings of shrink-and-perturb resets.

    Args:
        period: The number of agent steps between resets, warm-up included. None disables resets.
        last_step: The agent step after which there is no reset. None is no limit.
        shrink_factor: The fraction ρ of their weights that the encoder and the latent dynamics keep. The
            rest, and all of the other networks, are sampled with Xavier initialization.
    """

    period: int | None = None
    last_step: int | None = None
    shrink_factor: float = 0.5

    def __post_init__(self) -> None:
        validate_range(1, **{"resets.period": self.period})
        validate_range(0, **{"resets.last_step": self.last_step})
        validate_range(0, 1, **{"resets.shrink_factor": self.shrink_factor})

    def get_latest_step(self, agent_step: int) -> int:
        """Return the step of the latest reset up to and including ``agent_step``, or 0 if there is none."""
        if self.period is None:
            return 0
        limit = agent_step if self.last_step is None else min(agent_step, self.last_step)
        return limit - limit % self.period

    def reset_weights(
        self,
        representation: Representation,
        objectives: Iterable[nn.Module],
        q_network: nn.ModuleList,
        q_target: nn.ModuleList | None,
        rng: torch.Generator,
    ) -> None:
        """Reset the weights in place, with independent samples from ``rng`` for the target network.

        Args:
            representation: Holds the latent dynamics, which are shrunk, and the predictor, which is replaced.
            objectives: The auxiliary objectives, whose own networks are replaced.
            q_network: The online encoder, which is shrunk, and the Q head, which is replaced.
            q_target: Their target networks, if there are any.
            rng: The generator of the new weights.
        """
        for index, shrink_factor in enumerate((self.shrink_factor, 0.0)):
            shrink_and_perturb_(q_network[index], shrink_factor, rng)
            if q_target is not None:
                shrink_and_perturb_(q_network[index], shrink_factor, rng, target=q_target[index])
        for model in representation.forward_model, representation.backward_model:
            if model is not None:
                shrink_and_perturb_(model, self.shrink_factor, rng)
        if representation.predictor is not None:
            shrink_and_perturb_(representation.predictor, 0.0, rng)
        shared_parameters = {*representation.parameters(), *q_network.parameters()}
        for objective in objectives:
            shrink_and_perturb_(objective, 0.0, rng, excluded=shared_parameters)
