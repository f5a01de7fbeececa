"""Encodes the augmented views of a SAC minibatch, with one pass over the images for all networks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from modules.networks.augmentation import Augmentation, AugmentationParams, center_crop
from modules.networks.encoders import Trunk, VectorEncoder
from modules.networks.representation import Representation


@dataclass(frozen=True)
class ViewEncoder:
    """The V views of B observations are the V·B rows of each result, view by view.

    Args:
        augmentation: The augmentation of SAC's minibatches.
        view_count: The number of views of each observation (V).
        encoder: The critic's encoder, whose convolutions the actor shares.
        actor_trunk: The actor's own layer on those convolutions.
        representation: Holds the target encoder and the dtype of the feature maps.
    """

    augmentation: Augmentation
    view_count: int
    encoder: VectorEncoder
    actor_trunk: Trunk
    representation: Representation

    def crop_for_acting(self, observations: Tensor, explore: bool, dtype: torch.dtype) -> Tensor:
        """Return the centered views of ``observations``, without a border of zeros if ``explore``."""
        if explore:
            return center_crop(observations, self.augmentation.size, dtype)
        return self.augmentation.center_crop(observations, dtype)

    def encode_for_critic(self, observations: Tensor, params: AugmentationParams) -> Tensor:
        dtype = self.representation.dtype
        return self.augmentation.augment_and_encode(self.encoder, observations, params, dtype).flatten(0, 1)

    def encode_for_actor_and_target(
        self, observations: Tensor, params: AugmentationParams
    ) -> tuple[Tensor, ...]:
        """Return the actor's latents and the target encoder's latents."""

        def encode_images(images: Tensor) -> Tensor:
            actor_z = self.actor_trunk(self.encoder.convs(images))
            return torch.stack([actor_z, self.representation.target_encoder(images)], dim=1)

        z = self.augmentation.augment_and_encode(
            encode_images, observations, params, self.representation.dtype
        )
        return z.flatten(0, 1).unbind(1)

    def encode_for_actor_and_critic(
        self, observations: Tensor, params: AugmentationParams
    ) -> tuple[Tensor, ...]:
        """Return the actor's and the critic's latents of the first view. Only the actor's trunk learns."""

        def encode_images(images: Tensor) -> Tensor:
            with torch.no_grad():
                features = self.encoder.convs(images)
                critic_z = self.encoder.neck(features)
            return torch.stack([self.actor_trunk(features), critic_z], dim=1)

        dtype = self.representation.dtype
        z = self.augmentation.augment_and_encode(encode_images, observations, params.get_first_view(), dtype)
        actor_z, critic_z = z.unbind(1)
        return actor_z, critic_z.detach()

    def repeat_per_view(self, actions: Tensor) -> Tensor:
        """Map [B, A] to [V·B, A]."""
        return actions.repeat(self.view_count, 1)

    def split_views(self, values: Tensor) -> Tensor:
        """Map [V·B] to [V, B], or the two critics' [2, V·B] to [2·V, B]."""
        return values.view(-1, values.shape[-1] // self.view_count)
