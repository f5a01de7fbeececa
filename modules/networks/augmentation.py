"""Random crops, shifts and intensity noise, applied on the device with parameters sampled in advance."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from datamodules.runtime.errors import UserError
from modules.acceleration.compilation import compile_when_enabled
from modules.acceleration.kernels import get_kernel_settings

CHUNK_ELEMENT_COUNT = 64 * 9 * 84 * 84
"""Pixel values per chunk of a CPU batch, chosen so that the activations fit in the cache."""

IMAGES_REQUIRED_MESSAGE = (
    "An objective in model.objectives requires images, but the task has vector observations."
)

AugmentationType = Literal["crop", "full_crop", "shift", "translate"]


class AugmentationParams(NamedTuple):
    """The random parameters of one augmented view per image. All frames of a stack share them."""

    crop_offset: Tensor  # [..., 2]: row and column of the crop's top left pixel
    noise: Tensor  # [...]: ξ ~ N(0, 1), which scales the intensity

    @classmethod
    def stack_views(cls, *views: "AugmentationParams") -> "AugmentationParams":
        """Stack the parameters of several ``views`` of the same images along a new leading axis."""
        return cls(*map(torch.stack, zip(*views, strict=True)))

    def get_first_view(self) -> "AugmentationParams":
        """Return the parameters at index 0 of the leading axis."""
        return AugmentationParams(self.crop_offset[0], self.noise[0])


@dataclass(frozen=True)
class Augmentation:
    """Pads an image, crops it, and multiplies it by 1 + intensity · clip(ξ, −2, 2).

    Args:
        size: The height and width of the crop.
        offset_count: The row and column offsets of the crop are uniform on 0..offset_count − 1.
        padding: The number of pixels added on each side by replicating the edge.
        intensity: The scale of the multiplicative intensity noise.
        zero_padding: Whether the padding, and an image border of the same width, are zeros instead.
        allow_chunks: Whether a CPU encodes a large batch in chunks, which would change batch statistics.
    """

    size: int
    offset_count: int
    padding: int = 0
    intensity: float = 0.0
    zero_padding: bool = False
    allow_chunks: bool = True

    def sample_params(self, shape: tuple[int, ...], rng: torch.Generator) -> AugmentationParams:
        """Sample parameters with the leading dimensions ``shape`` from ``rng``, on its device."""
        crop_offset = torch.randint(self.offset_count, (*shape, 2), generator=rng, device=rng.device)
        return AugmentationParams(crop_offset, torch.randn(shape, generator=rng, device=rng.device))

    def augment_and_encode(
        self,
        network: Callable[[Tensor], Tensor],
        images: Tensor,
        params: AugmentationParams,
        dtype: torch.dtype,
    ) -> Tensor:
        """Augment uint8 ``images``, [..., C, H, W], scale them to [0, 1] in ``dtype``, and apply ``network``.

        ``params`` may have more leading axes than ``images``, to encode several views of each image.
        """
        images, crop_offsets = images.flatten(0, -4), params.crop_offset.flatten(0, -2)
        noise = params.noise.reshape(-1, 1, 1, 1).to(torch.promote_types(dtype, torch.float32))
        scales = (1 + self.intensity * noise.clamp(-2, 2)) / 255
        view_indices = torch.arange(len(scales), device=images.device)
        if get_kernel_settings().gpu_kernels:
            crops = self._gather_padded_crops(images, view_indices % len(images), crop_offsets)
            return network((crops * scales).to(dtype)).unflatten(0, params.noise.shape)

        images, chunk_count = _interleave_channels(self._pad_images(images)), 1
        if images.device.type == "cpu" and self.allow_chunks:
            element_count = prod((len(view_indices), images.shape[-1], self.size, self.size))
            chunk_count = -(-element_count // CHUNK_ELEMENT_COUNT)
        outputs = []
        for chunk in view_indices.chunk(chunk_count):
            crops = _gather_crops(images, chunk % len(images), crop_offsets[chunk], self.size)
            outputs.append(network(_scale_crops(crops, scales[chunk], dtype)))
        return (outputs[0] if chunk_count == 1 else torch.cat(outputs)).unflatten(0, params.noise.shape)

    def crop_uint8(self, images: Tensor, params: AugmentationParams) -> Tensor:
        """Pad and crop ``images``, [N, C, H, W], with ``params``, keeping uint8 and omitting the noise."""
        image_indices = torch.arange(len(images), device=images.device)
        images = _interleave_channels(self._pad_images(images))
        return _gather_crops(images, image_indices, params.crop_offset, self.size)

    def center_crop(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the centered view of uint8 ``images``, scaled to [0, 1] in ``dtype``."""
        return center_crop(self._pad_images(images) if self.zero_padding else images, self.size, dtype)

    def _gather_padded_crops(self, images: Tensor, image_indices: Tensor, crop_offsets: Tensor) -> Tensor:
        """Pad and crop by indexing alone, which compiles into one kernel with the operations that follow."""
        pixel_indices = torch.arange(self.size, device=images.device)
        if self.zero_padding:
            images = self._pad_images(images)
        else:
            pixel_indices = pixel_indices - self.padding
        rows, columns = (
            (crop_offsets[:, axis, None] + pixel_indices).clamp(0, images.shape[-1] - 1) for axis in (0, 1)
        )
        channels = torch.arange(images.shape[1], device=images.device)
        return images[
            image_indices[:, None, None, None],
            channels[:, None, None],
            rows[:, None, :, None],
            columns[:, None, None, :],
        ]

    def _pad_images(self, images: Tensor) -> Tensor:
        if self.zero_padding:
            return functional.pad(functional.pad(images, [-self.padding] * 4), [2 * self.padding] * 4)
        return functional.pad(images, [self.padding] * 4, "replicate") if self.padding else images


@dataclass(frozen=True)
class StateAugmentation(Augmentation):
    """The identity on vector observations, [..., O]. It never rounds them to bfloat16."""

    size: int = 0
    offset_count: int = 1

    def augment_and_encode(
        self,
        network: Callable[[Tensor], Tensor],
        images: Tensor,
        params: AugmentationParams,
        dtype: torch.dtype,
    ) -> Tensor:
        outputs = network(self.center_crop(images, dtype).flatten(0, -2))
        return outputs.unflatten(0, images.shape[:-1]).expand(*params.noise.shape, *outputs.shape[1:])

    def crop_uint8(self, images: Tensor, params: AugmentationParams) -> Tensor:
        raise UserError(IMAGES_REQUIRED_MESSAGE)

    def center_crop(self, images: Tensor, dtype: torch.dtype) -> Tensor:
        return images.to(torch.promote_types(dtype, torch.float32))


def make_augmentation(augmentation_type: AugmentationType, image_size: int, crop_size: int) -> Augmentation:
    """Return SAC's ``augmentation_type`` for frames of ``image_size`` and encoder inputs of ``crop_size``."""
    margin = image_size - crop_size
    if augmentation_type in ("shift", "translate"):
        zero_padding = augmentation_type == "translate"
        return Augmentation(crop_size, offset_count=margin + 9, padding=4, zero_padding=zero_padding)
    offset_count = margin + 1 if augmentation_type == "full_crop" else max(1, margin)
    return Augmentation(crop_size, offset_count)


def center_crop(images: Tensor, size: int, dtype: torch.dtype) -> Tensor:
    """Center-crop uint8 ``images``, [N, C, H, W], to ``size``, and scale them to [0, 1] in ``dtype``."""
    top = (images.shape[-1] - size) // 2
    return images[..., top : top + size, top : top + size].to(dtype, memory_format=torch.channels_last) / 255


@compile_when_enabled
def _scale_crops(crops: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return crops.to(scales.dtype).mul_(scales).to(dtype)


def _interleave_channels(images: Tensor) -> Tensor:
    """Copy [N, C, H, W] to a contiguous [N, H, W, C]. Stacking is several times as fast as permuting."""
    return torch.stack(images.unbind(1), dim=-1)


def _gather_crops(images: Tensor, image_indices: Tensor, crop_offsets: Tensor, size: int) -> Tensor:
    """Crop ``images``, [N, H, W, C], to channels-last [N, C, size, size], with one copy per crop row."""
    _, height, width, channel_count = images.shape
    rows = (image_indices * height + crop_offsets[:, 0])[:, None] + torch.arange(size, device=images.device)
    row_starts = (rows * width + crop_offsets[:, 1:]).flatten()
    sliding_windows = images.flatten().unfold(0, size * channel_count, channel_count)
    return sliding_windows.index_select(0, row_starts).view(-1, size, size, channel_count).permute(0, 3, 1, 2)
