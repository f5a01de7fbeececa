"""Decoders from vector latents to images."""

from math import prod

from torch import Tensor, nn

from datamodules.runtime.errors import UserError
from modules.networks.encoders import VectorEncoder
from modules.networks.initializers import init_delta_orthogonal_, init_orthogonal_linear_


class Decoder(nn.Module):
    """The built-in layers of ``encoder``, transposed: [N, latent] → [N, C, image_size, image_size]."""

    def __init__(self, encoder: nn.Module, image_size: int) -> None:
        super().__init__()
        if not isinstance(encoder, VectorEncoder):
            raise UserError(
                "Decoding requires the vector latents of continuous control (VectorEncoder), "
                f"but the encoder is a {type(encoder).__name__}."
            )
        conv_stack = encoder.get_conv_stack()
        self.feature_map_shape = conv_stack.output_shape
        self.linear = init_orthogonal_linear_(
            nn.Linear(encoder.neck.linear.out_features, prod(self.feature_map_shape))
        )
        self.layers = nn.ModuleList()
        size = image_size
        for conv in conv_stack.layers:
            assert isinstance(conv, nn.Conv2d)
            stride_count, remainder = divmod(size - 3, conv.stride[0])
            transposed_conv = nn.ConvTranspose2d(
                conv.out_channels, conv.in_channels, 3, conv.stride[0], output_padding=remainder
            )
            self.layers.insert(0, init_delta_orthogonal_(transposed_conv))
            size = stride_count + 1

    def forward(self, z: Tensor) -> Tensor:
        x = self.linear(z).unflatten(1, self.feature_map_shape).permute(0, 3, 1, 2)
        for layer in self.layers:
            x = layer(x.relu())
        return x
