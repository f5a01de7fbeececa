"""The base class of auxiliary losses, and their input."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from datamodules.replay.batches import SequenceBatch
from datamodules.runtime.errors import validate_range
from modules.core.hyperparameters import Configurable
from modules.core.schedules import GaussianRamp
from modules.networks.augmentation import AugmentationParams
from modules.networks.representation import SHARED_NETWORKS, Representation


@dataclass
class Encoded:
    """A batch of B windows, with the encodings that objectives share.

    Attributes:
        z: f(aug(s_0)), with gradient: [B, ...].
        view: The parameters of that augmentation.
        future_views: The parameters of the augmentations of s_1..s_K.
    """

    representation: Representation
    windows: SequenceBatch
    z: Tensor
    view: AugmentationParams
    future_views: AugmentationParams
    _future_targets: Tensor | None = None

    def pixels(self) -> Tensor:
        """Return the crops of s_0 from which ``z`` was computed: [B, C, H, W], uint8."""
        return self.representation.augmentation.crop_uint8(self.windows.observations[0], self.view)

    def future_targets(self, step_count: int | None = None) -> Tensor:
        """Return ḡ(f̄(aug(s_k))) for k = 1..``step_count``, by default up to K: [step_count, B, features].

        Each step is encoded once for all objectives.
        """
        if step_count is None:
            step_count = len(self.windows.actions)
        cached = self._future_targets
        if cached is None or len(cached) < step_count:
            steps = slice(0 if cached is None else len(cached), step_count)
            views = AugmentationParams(*(field[steps] for field in self.future_views))
            targets = self.representation.compute_target_projection(
                self.windows.observations[1:][steps], views
            )
            cached = self._future_targets = targets if cached is None else torch.cat([cached, targets])
        return cached[:step_count]


class Objective(Configurable, ABC):
    """An auxiliary loss. The learner trains its parameters, if it has any, with the representation's.

    Args:
        horizon: The number of agent steps that a window must span (K).
        weight: The loss coefficient λ. None is PlayVirtual's warm-up, which CycleWarmup can change.
    """

    weight: Tensor

    required_networks: ClassVar[tuple[str, ...]]
    """The representation's networks that the loss uses. A class that does not list them gets them all."""

    uses_first_latent: ClassVar[bool] = True
    """Whether the loss reads ``Encoded.z``, which may be empty if no objective does. It is not inherited."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.required_networks = vars(cls).get("required_networks", SHARED_NETWORKS)
        cls.uses_first_latent = vars(cls).get("uses_first_latent", True)

    def __init__(self, horizon: int, weight: float | None) -> None:
        super().__init__()
        validate_range(0, horizon=horizon, weight=weight)
        self.horizon = horizon
        self.weight_schedule: Callable[[int], float] | None = (
            GaussianRamp().get_value if weight is None else None
        )
        self.active = weight != 0
        # A tensor, changed in place, so that a compiled or captured update sees each new value.
        self.register_buffer(
            "weight", torch.tensor(GaussianRamp().get_value(0) if weight is None else float(weight))
        )

    def set_step(self, env_step: int) -> None:
        """Set a scheduled weight to its value at ``env_step``."""
        if self.weight_schedule:
            self.weight.fill_(self.weight_schedule(env_step))

    def build(self, representation: Representation) -> None:
        """Create the objective's own networks, if it has any."""

    def draw(self, representation: Representation, size: int, rng: torch.Generator) -> dict[str, Any]:
        """Return the random tensors that :meth:`forward` needs for a batch of ``size`` windows."""
        return {}

    def update_targets(self, tau: float) -> None:
        """Soft-update the objective's own target networks by ``tau``, whenever the target encoder is."""

    @abstractmethod
    def forward(self, encoded: Encoded, random_inputs: dict[str, Any]) -> Tensor:
        """Return the unweighted loss of each window: [B]."""
