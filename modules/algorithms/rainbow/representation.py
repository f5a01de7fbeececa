"""Rainbow's representation, whose latents are feature maps."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import nn

from datamodules import EnvSpec
from datamodules.runtime.errors import UserError, validate_range
from modules.networks.augmentation import Augmentation, StateAugmentation
from modules.networks.custom_encoder import Encoder, EncoderAdapter
from modules.networks.dynamics import ConvDynamics, FlatDynamics
from modules.networks.encoders import ConvStack, FeatureMapEncoder, LinearStack
from modules.networks.feature_network import FeatureNetwork
from modules.networks.heads.dueling import DuelingHead, HeadProjection
from modules.networks.reinitialization import init_xavier_network_
from modules.networks.representation import Representation


@dataclass(frozen=True)
class Architecture:
    """The details in which SPR's networks, which are the defaults, differ from BBF's.

    Args:
        initializer: ``default`` is PyTorch's, and ``xavier`` is Xavier-uniform with zero biases. A custom
            ``encoder`` and the objectives' own networks keep their initialization.
        dynamics_batch_norm: Whether the latent dynamics have a BatchNorm layer.
        projection: The projection g is the first layer of all ``streams``, or of the ``advantage`` stream.
        rescale_epsilon: The term that min-max normalization adds to its denominator.
    """

    initializer: Literal["default", "xavier"] = "default"
    dynamics_batch_norm: bool = True
    projection: Literal["streams", "advantage"] = "streams"
    rescale_epsilon: float = 0.0

    def __post_init__(self) -> None:
        validate_range(0, 1, **{"architecture.rescale_epsilon": self.rescale_epsilon})

    def build_network[Network: nn.Module](
        self, constructor: Callable[..., Network], *args: object
    ) -> Network:
        """Return ``constructor(*args)``, initialized by ``initializer``."""
        network = constructor(*args)
        return init_xavier_network_(network) if self.initializer == "xavier" else network


def make_feature_network(
    spec: EnvSpec,
    encoder: Encoder | None,
    filters: Sequence[int],
    kernels: Sequence[int],
    strides: Sequence[int],
    architecture: Architecture,
) -> FeatureNetwork:
    """Return the layers of the encoder: an MLP for vectors, and ``encoder`` or convolutions for images."""
    if not spec.pixels:
        if encoder is not None:
            raise UserError("model.encoder requires images, but the task has vector observations.")
        return architecture.build_network(LinearStack, spec.observation_shape[0], filters)
    channels, image_size, _ = spec.observation_shape
    if encoder is not None:
        return EncoderAdapter(encoder, channels, image_size)
    return architecture.build_network(ConvStack, channels, image_size, filters, kernels, strides)


def make_shift_augmentation(
    spec: EnvSpec, convs: FeatureNetwork, shift: int, symmetric_shift: bool, intensity: float
) -> Augmentation:
    """Return the augmentation of the inputs of ``convs``. The options are those of ``Rainbow``."""
    if not spec.pixels:
        return StateAugmentation()
    return Augmentation(
        spec.observation_shape[-1],
        max(1, 2 * shift + symmetric_shift),
        padding=shift,
        intensity=intensity,
        allow_chunks=not convs.uses_batch_statistics,
    )


def make_representation(
    spec: EnvSpec,
    augmentation: Augmentation,
    encoder: FeatureMapEncoder,
    head: DuelingHead,
    architecture: Architecture,
    q_target: nn.ModuleList | None,
) -> Representation:
    """Return the representation of ``encoder``, whose projection shares the weights of ``head``.

    If ``q_target``, a target encoder and head, is given, f̄ and ḡ share its weights too.
    """
    make_projection = partial(HeadProjection, advantage_only=architecture.projection == "advantage")
    projection = make_projection(head)
    make_dynamics = partial(
        architecture.build_network,
        FlatDynamics if encoder.convs.is_flat else ConvDynamics,
        encoder.convs.output_shape[-1],
        spec.actions,
        architecture.dynamics_batch_norm,
        architecture.rescale_epsilon,
    )
    feature_count = projection.out_features
    factories: dict[str, Callable[[], nn.Module]] = {
        "forward_model": make_dynamics,
        "backward_model": make_dynamics,
        "projection": partial(make_projection, head),
        "target_projection": partial(deepcopy, projection),
        "predictor": partial(architecture.build_network, nn.Linear, feature_count, feature_count),
    }
    if q_target is not None:
        factories["target_encoder"] = partial(q_target.get_submodule, "0")
        factories["target_projection"] = partial(make_projection, q_target[1])
    return Representation(
        spec, augmentation, encoder, encoder.convs.output_shape, factories, owns_targets=q_target is None
    )
