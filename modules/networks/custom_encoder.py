"""The base class of ``model.encoder``, and its adapter to the learners' layouts and dtypes."""

import inspect
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from datamodules.runtime.errors import UserError
from modules.acceleration.verification import describe_error
from modules.core.hyperparameters import Configurable
from modules.networks.feature_network import FeatureNetwork


class Encoder(Configurable, ABC):
    """Replaces the convolutions of a learner from pixels. Its constructor's arguments are its options."""

    is_built = False

    def __init__(self) -> None:
        super().__init__()

    @abstractmethod
    def build(self, channels: int, image_size: int) -> None:
        """Create the layers for images of shape [``channels``, ``image_size``, ``image_size``]."""

    @abstractmethod
    def forward(self, images: Tensor) -> Tensor:
        """Map ``images`` in [0, 1], [N, C, H, W], to feature maps, [N, C′, H′, W′], or vectors, [N, F]."""


class EncoderAdapter(FeatureNetwork):
    """Builds ``encoder``, and infers its properties from trial calls of a copy.

    Raises:
        UserError: If ``encoder`` fails on such images, has an unsupported output, or samples random numbers.
    """

    def __init__(self, encoder: Encoder, channels: int, image_size: int) -> None:
        super().__init__()
        self.encoder, input_shape = encoder, (2, channels, image_size, image_size)
        _build_encoder(encoder, channels, image_size)
        try:
            _initialize_lazy_layers(encoder, input_shape)
            with torch.device("cpu"), torch.no_grad(), torch.random.fork_rng(devices=[]):
                self._inspect_encoder(_copy_to_cpu(encoder), torch.rand(input_shape))
        except UserError:
            raise
        except Exception as error:
            raise UserError(
                f"model.encoder {type(encoder).__name__} fails on images of shape {list(input_shape)}. "
                f"{describe_error(error)}"
            ) from error

    def forward(self, images: Tensor) -> Tensor:
        # The copy allows in-place operations on images that other networks read too.
        dtype = torch.promote_types(images.dtype, torch.float32)
        inputs = images.to(dtype, memory_format=self.memory_format, copy=True)
        if images.dtype == torch.bfloat16:
            # A CUDA graph cannot capture autocast's cache of weights.
            with torch.autocast(images.device.type, torch.bfloat16, cache_enabled=False):
                features = self.encoder(inputs)
        else:
            features = self.encoder(inputs)
        return (features[:, None, None] if self.is_flat else features.permute(0, 2, 3, 1)).to(images.dtype)

    def _inspect_encoder(self, encoder: nn.Module, images: Tensor) -> None:
        """Set ``memory_format`` and the attributes of a feature network from calls on two ``images``."""

        def compute_features() -> Any:
            return encoder(images.to(memory_format=self.memory_format, copy=True))

        name, rng_state = type(encoder).__name__, torch.get_rng_state()
        try:
            self.memory_format = torch.channels_last  # faster, but Tensor.view may reject it
            features = compute_features()
        except RuntimeError:
            self.memory_format = torch.contiguous_format
            features = compute_features()
        if not torch.get_rng_state().equal(rng_state):
            raise UserError(
                f"model.encoder {name} samples random numbers in forward, as dropout does, so a run could "
                "not resume exactly. Set its dropout probabilities to 0."
            )
        shape = list(features.shape) if isinstance(features, Tensor) else []
        if len(shape) not in (2, 4) or shape[0] != len(images) or 0 in shape:
            raise UserError(
                f"model.encoder {name} must return a tensor [N, C, H, W] or [N, features], but for "
                f"N={len(images)} it returns {shape or f'a {type(features).__name__}'}."
            )
        self.is_flat = len(shape) == 2
        self.output_shape = (1, 1, shape[1]) if self.is_flat else (shape[2], shape[3], shape[1])
        if not next(self.encoder.parameters()).is_meta:
            images[1].square_()
            self.uses_batch_statistics = not compute_features()[0].equal(features[0])


def warn_about_replaced_options(constructor: Callable[..., None], **options: Any) -> None:
    """Warn about each of the built-in convolutions' ``options`` that is not the ``constructor``'s default."""
    parameters = inspect.signature(constructor).parameters
    for name, value in options.items():
        if (tuple(value) if isinstance(value, list) else value) != parameters[name].default:
            message = f"model.{name}={value} does not apply to model.encoder, which has its own init_args."
            warnings.warn(message, stacklevel=2)


def _build_encoder(encoder: Encoder, channels: int, image_size: int) -> None:
    name = type(encoder).__name__
    if not isinstance(encoder, Encoder):
        raise UserError(f"model.encoder must be an instance of modules.networks.Encoder, not a {name}.")
    if encoder.is_built:
        raise UserError(f"model.encoder {name} belongs to another agent. Pass a new instance.")
    encoder.build(channels, image_size)
    encoder.is_built = True
    if not list(encoder.parameters()):
        raise UserError(f"model.encoder {name} has no parameters. Assign its layers to attributes in build.")


@torch.no_grad()
def _initialize_lazy_layers(encoder: nn.Module, input_shape: tuple[int, ...]) -> None:
    """Call ``encoder`` once if it has lazy layers, in evaluation mode so that no statistic is updated."""
    if any(map(nn.parameter.is_lazy, encoder.state_dict(keep_vars=True).values())):
        modes = {module: module.training for module in encoder.modules()}
        encoder.eval()(torch.zeros(input_shape))
        for module, mode in modes.items():
            module.training = mode


def _copy_to_cpu(encoder: nn.Module) -> nn.Module:
    """Return a copy of ``encoder`` on the CPU. Tensors on the meta device become zeros."""
    copy = deepcopy(encoder)
    if not next(copy.parameters()).is_meta:
        return copy.cpu()
    copy.to_empty(device="cpu")
    for tensor in *copy.parameters(), *copy.buffers():
        tensor.zero_()
    return copy
