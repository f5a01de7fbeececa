"""Augmentation equals its definition."""

import pytest
import torch
from torch import nn

from modules.networks.augmentation import Augmentation


@pytest.mark.parametrize("chunk_element_count", [10**9, 300])
def test_augmentation_is_a_padded_crop_and_a_scaling_for_any_chunk_size(chunk_element_count, monkeypatch):
    monkeypatch.setattr("modules.networks.augmentation.CHUNK_ELEMENT_COUNT", chunk_element_count)
    images = torch.randint(256, (5, 2, 9, 9), dtype=torch.uint8)
    augmentation = Augmentation(8, offset_count=6, padding=2, intensity=0.05)
    params = augmentation.sample_params((3, 5), torch.Generator().manual_seed(0))
    actual = augmentation.augment_and_encode(nn.Identity(), images, params, torch.float64)
    for view_index, image_index in torch.cartesian_prod(torch.arange(3), torch.arange(5)):
        crop_offset = params.crop_offset[view_index, image_index, :, None]
        rows, columns = (crop_offset - 2 + torch.arange(8)).clamp(0, 8)
        scale = 1 + 0.05 * params.noise[view_index, image_index].double().clamp(-2, 2)
        expected = images[image_index][:, rows][:, :, columns].double() / 255 * scale
        torch.testing.assert_close(actual[view_index, image_index], expected)
