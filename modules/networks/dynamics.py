"""Latent dynamics. The forward model h and the backward model b are two instances of one class.

Given latents ``z``, [N, ...], and ``actions``, [K, N, ...], a model returns a list of the K predicted
latents. With ``last_only``, the list contains only the last one.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from modules.acceleration import winograd
from modules.acceleration.compilation import compile_for_gpu, compile_when_enabled
from modules.acceleration.kernels import get_kernel_settings
from modules.networks.encoders import min_max_normalize


class MLPDynamics(nn.Module):
    """The transition model for vector latents and continuous actions."""

    def __init__(self, latent_dim: int, action_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(latent_dim + action_dim, hidden_dim),
            nn.LayerNorm(hidden_dim),
            nn.ReLU(inplace=True),
            nn.Linear(hidden_dim, latent_dim),
        )

    @compile_for_gpu
    def forward(self, z: Tensor, actions: Tensor, last_only: bool = False) -> list[Tensor]:
        latents = []
        for action in actions:
            z = self.mlp(torch.cat([z, action], dim=-1))
            latents.append(z)
        return latents[-1:] if last_only else latents


class FlatDynamics(nn.Module):
    """:class:`ConvDynamics` for 1×1 feature maps, on which only the center tap of a kernel has an effect."""

    def __init__(
        self, channel_count: int, action_count: int, batch_norm: bool = True, rescale_epsilon: float = 0.0
    ) -> None:
        super().__init__()
        self.action_count, self.rescale_epsilon = action_count, rescale_epsilon
        self.mlp = nn.Sequential(
            nn.Linear(channel_count + action_count, channel_count),
            nn.ReLU(inplace=True),
            nn.BatchNorm1d(channel_count, track_running_stats=False) if batch_norm else nn.Identity(),
            nn.Linear(channel_count, channel_count),
            nn.ReLU(inplace=True),
        )

    @compile_for_gpu
    def forward(self, z: Tensor, actions: Tensor, last_only: bool = False) -> list[Tensor]:
        x, latents = z.flatten(1), []
        for one_hot in torch.eye(self.action_count, dtype=z.dtype, device=z.device)[actions]:
            x = min_max_normalize(self.mlp(torch.cat([x, one_hot], dim=1)), (1,), self.rescale_epsilon)
            latents.append(x.view(z.shape))
        return latents[-1:] if last_only else latents


class ConvDynamics(nn.Module):
    """The transition model for feature maps and discrete actions.

    One step is convolution, ReLU, BatchNorm, convolution, ReLU and min-max normalization. The first
    convolution also reads one-hot action planes. Their contribution to its output depends only on the action,
    so it is computed once per action. BatchNorm always uses the batch statistics of the current step.

    Args:
        channel_count: The number of channels of a latent.
        action_count: The number A of discrete actions.
        batch_norm: Whether a step includes the BatchNorm.
        rescale_epsilon: The term that min-max normalization adds to its denominator.
    """

    def __init__(
        self, channel_count: int, action_count: int, batch_norm: bool = True, rescale_epsilon: float = 0.0
    ) -> None:
        super().__init__()
        self.rescale_epsilon = rescale_epsilon
        self.first = nn.Conv2d(channel_count + action_count, channel_count, 3)
        self.norm = nn.BatchNorm1d(channel_count, track_running_stats=False) if batch_norm else None
        self.second = nn.Conv2d(channel_count, channel_count, 3)

    def forward(self, z: Tensor, actions: Tensor, last_only: bool = False) -> list[Tensor]:
        unroll = self._unroll_channels_last if get_kernel_settings().gpu_kernels else self._unroll_winograd
        return [latent.to(z.dtype) for latent in unroll(z, actions)[-1 if last_only else 0 :]]

    def _get_norm_parameters(self) -> tuple[Tensor, Tensor] | None:
        return None if self.norm is None else (self.norm.weight, self.norm.bias)

    def _split_first_layer(self, z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the weight for ``z``, the one-hot actions, and their outputs, [A, C, rows, columns]."""
        _, row_count, column_count, channel_count = z.shape
        latent_weight, action_weight = self.first.weight.tensor_split([channel_count], dim=1)
        one_hots = torch.eye(action_weight.shape[1], dtype=z.dtype, device=z.device)
        planes = one_hots[:, :, None, None].expand(-1, -1, row_count, column_count)
        return latent_weight, one_hots, functional.conv2d(planes, action_weight, self.first.bias, padding=1)

    def _unroll_channels_last(self, z: Tensor, actions: Tensor) -> list[Tensor]:
        """Unroll in the layout [N, rows, columns, channels], which cuDNN convolves without a copy."""
        dtype = torch.bfloat16 if get_kernel_settings().bfloat16 else z.dtype
        latent_weight, one_hots, action_maps = self._split_first_layer(z)
        action_terms = one_hots.to(dtype)[actions] @ action_maps.permute(0, 2, 3, 1).flatten(1).to(dtype)
        first_weight, second_weight = (
            weight.to(dtype, memory_format=torch.channels_last)
            for weight in (latent_weight, self.second.weight)
        )

        assert self.second.bias is not None
        x, latents = z.to(dtype).contiguous(), []
        for action_term in action_terms.unbind():
            x = _step_channels_last(
                x,
                action_term,
                first_weight,
                self._get_norm_parameters(),
                second_weight,
                self.second.bias,
                self.rescale_epsilon,
            )
            latents.append(x)
        return latents

    def _unroll_winograd(self, z: Tensor, actions: Tensor) -> list[Tensor]:
        """Unroll in the layout [rows, columns, N, channels], in which each Winograd stage is one matmul."""
        latent_weight, one_hots, action_maps = self._split_first_layer(z)
        action_maps = action_maps.permute(2, 3, 0, 1).flatten(0, 1).contiguous()
        first_kernel, second_kernel = (
            winograd.prepare_kernel(weight, z.shape[1]) if z.shape[1] == z.shape[2] else weight
            for weight in (latent_weight, self.second.weight)
        )

        assert self.second.bias is not None
        x, latents = z.permute(1, 2, 0, 3).contiguous(), []
        for action in actions:
            x = _step_winograd(
                x,
                one_hots[action],
                action_maps,
                first_kernel,
                self._get_norm_parameters(),
                second_kernel,
                self.second.bias,
                self.rescale_epsilon,
            )
            latents.append(x.permute(2, 0, 1, 3))
        return latents


@compile_when_enabled
def _step_winograd(
    x: Tensor,  # [rows, columns, N, channels]
    one_hot: Tensor,  # [N, A]
    action_maps: Tensor,  # [rows · columns, A, channels]
    first_kernel: winograd.WinogradKernel | Tensor,
    norm_parameters: tuple[Tensor, Tensor] | None,
    second_kernel: winograd.WinogradKernel | Tensor,
    second_bias: Tensor,
    rescale_epsilon: float,
) -> Tensor:
    """Compute one step of :class:`ConvDynamics` with Winograd convolutions."""
    hidden = winograd.apply_convolution(x, first_kernel).flatten(0, 1)
    hidden = torch.baddbmm(hidden, one_hot.expand(len(hidden), -1, -1), action_maps).relu()
    hidden = _apply_batch_norm(hidden.flatten(0, 1), norm_parameters)
    outputs = (winograd.apply_convolution(hidden.view(x.shape), second_kernel) + second_bias).relu()
    return min_max_normalize(outputs, (0, 1, 3), rescale_epsilon)


@compile_for_gpu
def _step_channels_last(
    x: Tensor,  # [N, rows, columns, channels]
    action_term: Tensor,  # [N, rows · columns · channels]
    first_weight: Tensor,
    norm_parameters: tuple[Tensor, Tensor] | None,
    second_weight: Tensor,
    second_bias: Tensor,
    rescale_epsilon: float,
) -> Tensor:
    """Compute one step, with convolutions in the dtype of ``x`` and the rest in that of ``second_bias``."""

    def apply_convolution(feature_maps: Tensor, weight: Tensor) -> Tensor:
        outputs = functional.conv2d(feature_maps.to(x.dtype).permute(0, 3, 1, 2), weight, padding=1)
        return outputs.permute(0, 2, 3, 1).to(second_bias.dtype)

    hidden = (apply_convolution(x, first_weight) + action_term.view(x.shape)).relu()
    hidden = _apply_batch_norm(hidden.flatten(0, 2), norm_parameters)
    outputs = (apply_convolution(hidden.view(x.shape), second_weight) + second_bias).relu()
    return min_max_normalize(outputs, (1, 2, 3), rescale_epsilon).to(x.dtype)


def _apply_batch_norm(x: Tensor, parameters: tuple[Tensor, Tensor] | None) -> Tensor:
    """Normalize ``x``, [N, channels], with the weight and bias ``parameters``, unless they are None."""
    return x if parameters is None else functional.batch_norm(x, None, None, *parameters, training=True)
