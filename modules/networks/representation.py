"""The networks that a learner shares with its auxiliary objectives."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from datamodules import EnvSpec
from datamodules.runtime.errors import UserError, make_unknown_name_error
from modules.acceleration.compilation import compile_for_gpu
from modules.acceleration.kernels import get_kernel_settings
from modules.core.optimization import soft_update
from modules.networks.augmentation import IMAGES_REQUIRED_MESSAGE, Augmentation, AugmentationParams

SHARED_NETWORKS = (
    "target_encoder",
    "forward_model",
    "backward_model",
    "projection",
    "target_projection",
    "predictor",
)
"""The networks that are built on request, in the order of their parameters in a checkpoint."""

COMPARISON_NETWORKS = ("target_encoder", "projection", "target_projection", "predictor")
"""The networks of :meth:`Representation.compute_distance` and of its targets."""


class Representation(nn.Module):
    """An encoder, and the networks that objectives share. Each of those is None until it is requested.

    Args:
        factories: The constructor of each of ``SHARED_NETWORKS``, by name. The target encoder's default
            copies ``encoder``.
        owns_targets: Whether :meth:`update_targets` moves f̄ and ḡ. False if the learner updates them.

    Attributes:
        encoder: f, which the learner's value function reads too.
        target_encoder: f̄, the moving average of f.
        forward_model: h, from a latent and an action to the next latent.
        backward_model: b, from a latent and the preceding action to the previous latent.
        projection: g, from latents to the space in which they are compared.
        target_projection: ḡ, the moving average of g.
        predictor: q, which only the online side of a comparison passes through.
        latent_shape: The shape of one latent.
    """

    target_encoder: nn.Module
    forward_model: nn.Module
    backward_model: nn.Module
    projection: nn.Module
    target_projection: nn.Module
    predictor: nn.Module
    host_only_attributes = ("_factories",)

    def __init__(
        self,
        spec: EnvSpec,
        augmentation: Augmentation,
        encoder: nn.Module,
        latent_shape: tuple[int, ...],
        factories: dict[str, Callable[[], nn.Module]],
        owns_targets: bool = True,
    ) -> None:
        super().__init__()
        self.spec, self.augmentation, self.latent_shape = spec, augmentation, latent_shape
        self.encoder, self.owns_targets = encoder, owns_targets
        self._factories = {"target_encoder": partial(deepcopy, encoder)} | factories
        for name in SHARED_NETWORKS:
            self.register_module(name, None)

    def build_networks(self, *names: str) -> None:
        """Build each of the shared networks ``names`` that does not exist yet."""
        for name in names:
            if name not in SHARED_NETWORKS:
                raise make_unknown_name_error("shared network", name, SHARED_NETWORKS)
            if getattr(self, name) is None:
                network = self._factories[name]()
                setattr(self, name, network.requires_grad_(False) if name.startswith("target_") else network)

    def get_image_size(self) -> int:
        """Return the height and width of the encoder's input. Raise ``UserError`` if it is not an image."""
        if not self.spec.pixels:
            raise UserError(IMAGES_REQUIRED_MESSAGE)
        return self.augmentation.size

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the encoders' inputs, and therefore of their convolutions."""
        return torch.bfloat16 if get_kernel_settings().bfloat16 else next(self.encoder.parameters()).dtype

    @compile_for_gpu
    def encode(self, observations: Tensor, params: AugmentationParams) -> Tensor:
        """Return f(aug(s)) for ``observations`` s and the augmentation ``params``."""
        return self.augmentation.augment_and_encode(self.encoder, observations, params, self.dtype)

    @torch.no_grad()
    @compile_for_gpu
    def compute_target_projection(self, observations: Tensor, params: AugmentationParams) -> Tensor:
        """Return ḡ(f̄(aug(s))), without gradient."""
        return self.target_projection(
            self.augmentation.augment_and_encode(self.target_encoder, observations, params, self.dtype)
        )

    @compile_for_gpu
    def compute_distance(self, z: Tensor, target: Tensor) -> Tensor:
        """Return 2 − 2·cos(q(g(``z``)), ``target``)."""
        return compute_cosine_distance(self.predictor(self.projection(z)), target)

    def get_trainable_networks(self) -> list[nn.Module]:
        """Return the networks that only the objectives train."""
        networks = self.forward_model, self.backward_model, self.projection, self.predictor
        return [network for network in networks if network is not None]

    def update_targets(self, tau: float) -> None:
        for target, online in (self.target_encoder, self.encoder), (self.target_projection, self.projection):
            if target is not None and self.owns_targets:
                soft_update(target, online, tau)


def compute_cosine_distance(x: Tensor, y: Tensor) -> Tensor:
    """Return ‖x/‖x‖ − y/‖y‖‖² along the last axis, with the norms clamped to at least 0.001."""
    return (
        (functional.normalize(x, dim=-1, eps=1e-3) - functional.normalize(y, dim=-1, eps=1e-3))
        .square()
        .sum(-1)
    )
