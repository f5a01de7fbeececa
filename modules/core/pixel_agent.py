"""The base class of the learners from pixels: a representation and its auxiliary objectives."""

from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from datamodules import EnvSpec, StepContext
from datamodules.replay.batches import SequenceBatch
from datamodules.runtime.errors import UserError
from modules.core.agent import RandomInputs
from modules.core.checkpoint_migration import remove_unused_networks
from modules.core.metrics import Metrics
from modules.core.minibatch_agent import MinibatchAgent
from modules.networks.representation import Representation
from modules.objectives import Encoded, Objective
from modules.objectives.latent_rollouts import LatentRollouts, predict_latent_rollouts

LEARNER_LOSS_NAMES = ("actor", "auxiliary", "critic", "rl", "temperature", "total")
"""An objective of one of these names is logged as ``loss/NAME_objective``."""


class _ObjectiveDict(nn.ModuleDict):
    def __setitem__(self, name: str, objective: nn.Module) -> None:
        self._modules[name] = objective  # ModuleDict refuses the names of its methods, such as "values"


class PixelAgent(MinibatchAgent):
    """A learner to which auxiliary objectives can be added by name.

    Args:
        objectives: Additional auxiliary objectives, by name.
    """

    representation: Representation
    uses_onednn_matmul = True

    def __init__(self, spec: EnvSpec, objectives: dict[str, Objective] | None = None, **kwargs: Any) -> None:
        super().__init__(spec, **kwargs)
        self.objectives = cast(dict[str, Objective], _ObjectiveDict())
        self.horizon = 0
        self._extra_objectives = objectives or {}

    @property
    def sequence_horizon(self) -> int:
        """The longest horizon of the enabled objectives. ``horizon`` also counts the disabled ones."""
        return max([0, *(objective.horizon for objective in self.objectives.values())])

    def set_representation(self, representation: Representation) -> None:
        self.representation = representation
        self.add_objectives(self._extra_objectives)

    def add_objectives(self, objectives: Mapping[str, Objective]) -> None:
        """Build the enabled ``objectives``, and lengthen the sampled windows to the longest horizon."""
        for name, objective in objectives.items():
            if name in self.objectives:
                raise UserError(f"{type(self).__name__} has an objective named '{name}' already.")
            self.horizon = max(self.horizon, objective.horizon)
            if objective.active:
                self.representation.build_networks(*objective.required_networks)
                objective.build(self.representation)
                self.objectives[name] = objective

    def sample_objective_inputs(self, batch_size: int, rng: torch.Generator) -> RandomInputs:
        """Sample each objective's inputs, as ``objective/NAME``, and the shared augmentations of s_1..s_K."""
        random_inputs: RandomInputs = {
            "future": self.representation.augmentation.sample_params((self.sequence_horizon, batch_size), rng)
        }
        return random_inputs | {
            f"objective/{name}": objective.draw(self.representation, batch_size, rng)
            for name, objective in self.objectives.items()
        }

    def compute_auxiliary_losses(
        self, z: Tensor, windows: SequenceBatch, weights: Tensor | float, random_inputs: RandomInputs
    ) -> tuple[Tensor, Metrics]:
        """Return Σ λ·ℓ [B], given the first latents ``z`` of ``windows``. Metrics are mean(``weights``·ℓ)."""
        encoded = Encoded(self.representation, windows, z, random_inputs["online"], random_inputs["future"])
        total_losses, metrics = z.new_zeros(len(z)), {}
        for name, objective in self.objectives.items():
            losses = objective(encoded, random_inputs[f"objective/{name}"])
            total_losses = total_losses + objective.weight * losses
            suffix = "_objective" if name in LEARNER_LOSS_NAMES else ""
            metrics[f"loss/{name}{suffix}"] = (weights * losses.detach()).mean()
            metrics[f"lambda/{name}"] = objective.weight.clone()
        return total_losses, metrics

    def predict_rollouts(
        self, observations: Tensor, actions: Tensor, rng: torch.Generator
    ) -> LatentRollouts | None:
        return predict_latent_rollouts(
            self.representation, self.objectives.values(), observations, actions, rng
        )

    def update_targets(self, tau: float) -> None:
        self.representation.update_targets(tau)
        for objective in self.objectives.values():
            objective.update_targets(tau)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        remove_unused_networks(checkpoint, self.representation, self.build_optimizers)
        super().on_load_checkpoint(checkpoint)

    def on_train_batch_start(self, step: StepContext, batch_index: int) -> None:
        for objective in self.objectives.values():
            objective.set_step(step.env_step)


def compute_latent_std(z: Tensor) -> Tensor:
    """Return the batch standard deviation of ``z``, averaged over features. It is 0 after a collapse."""
    return (z - z.mean(0)).square().mean(0).sqrt().mean().detach()
