"""The representation of SAC from pixels, whose latents are vectors."""

from dataclasses import replace
from functools import partial

from torch import nn

from datamodules import EnvSpec
from modules.networks.augmentation import Augmentation, AugmentationType, make_augmentation
from modules.networks.dynamics import MLPDynamics
from modules.networks.encoders import VectorEncoder
from modules.networks.feature_network import FeatureNetwork
from modules.networks.mlp import make_mlp
from modules.networks.representation import Representation


def make_augmentations(
    augmentation_type: AugmentationType,
    image_size: int,
    crop_size: int,
    window_intensity: float | None,
    convs: FeatureNetwork,
) -> tuple[Augmentation, Augmentation]:
    """Return the augmentations of transitions and of windows. They are equal without ``window_intensity``."""

    def make_variant(variant_type: AugmentationType, intensity: float) -> Augmentation:
        variant = make_augmentation(variant_type, image_size, crop_size)
        return replace(variant, intensity=intensity, allow_chunks=not convs.uses_batch_statistics)

    augmentation = make_variant(augmentation_type, 0.0)
    if window_intensity is None:
        return augmentation, augmentation
    # As in PlayVirtual's code, the crops of windows include the last offset.
    window_type = "full_crop" if augmentation_type == "crop" else augmentation_type
    return augmentation, make_variant(window_type, window_intensity)


def make_representation(
    spec: EnvSpec, augmentation: Augmentation, encoder: VectorEncoder, dynamics_dim: int, projection_dim: int
) -> Representation:
    latent_dim = encoder.neck.linear.out_features
    make_head = partial(_make_head, latent_dim, projection_dim)
    make_dynamics = partial(MLPDynamics, latent_dim, spec.actions, dynamics_dim)
    representation = Representation(
        spec,
        augmentation,
        encoder,
        latent_shape=(latent_dim,),
        factories={
            **dict.fromkeys(["forward_model", "backward_model"], make_dynamics),
            **dict.fromkeys(["projection", "target_projection", "predictor"], make_head),
        },
    )
    representation.build_networks("target_encoder")  # for the target critics
    return representation


def _make_head(latent_dim: int, hidden_dim: int) -> nn.Module:
    return make_mlp((latent_dim, hidden_dim, latent_dim), lambda layer: layer)
