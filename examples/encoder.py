"""An encoder of your own, for any method from pixels.

python -m benchmarks.run --config configs/quickstart.yaml --model.encoder examples.encoder.PatchEncoder
"""

from torch import Tensor, nn

from modules.networks import Encoder


class PatchEncoder(Encoder):
    """Embeds non-overlapping patches, and combines neighboring ones with a convolution.

    Args:
        width: The number of channels.
        grid_size: The minimum number of patches along each side of an image.
    """

    def __init__(self, width: int = 32, grid_size: int = 7) -> None:
        super().__init__()
        self.width, self.grid_size = width, grid_size

    def build(self, channels: int, image_size: int) -> None:
        patch_size = image_size // self.grid_size
        self.layers = nn.Sequential(
            nn.Conv2d(channels, self.width, patch_size, stride=patch_size),
            nn.GroupNorm(1, self.width),
            nn.GELU(),
            nn.Conv2d(self.width, self.width, 3, padding=1),
            nn.GELU(),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)
