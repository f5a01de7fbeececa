"""MLR's masks and loss."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from datamodules import EnvSpec, StepContext
from datamodules.runtime.errors import UserError
from modules import MLR
from modules.objectives import MaskedLatentReconstruction
from tests.helpers.toys import (
    SMALL_SIZES,
    SPECS,
    make_random_replay_buffer,
    make_small_pixel_agent,
    make_small_playvirtual,
)


def compute_losses(agent, windows, random_inputs):
    return agent.compute_auxiliary_losses(torch.empty(windows.mask.shape[1], 0), windows, 1.0, random_inputs)[
        0
    ]


def sample_windows(agent):
    rng = torch.Generator().manual_seed(0)
    windows = agent.sample_batch(make_random_replay_buffer(agent.spec, steps=30), rng).windows
    return windows, agent.sample_random_inputs(rng)


def test_mlr_mask():
    sizes = {"crop_size": 100, "filters": 1, "strides": (4, 4), "window_batch_size": 2, "batch_size": 2}
    agent = MLR(EnvSpec((9, 100, 100), actions=2, discrete=False), **SMALL_SIZES[False] | sizes)
    (windows, random_inputs), encoder_inputs = sample_windows(agent), []
    windows.observations.fill_(255)
    agent.encoder.register_forward_pre_hook(lambda _, arguments: encoder_inputs.append(arguments[0]))
    compute_losses(agent, windows, random_inputs)

    is_zero = (torch.cat(encoder_inputs) == 0).view(2, 8, 2, 9, 100, 100)  # block, step, window, channel
    assert (is_zero.sum((-2, -1)) == 5000).all()
    assert (is_zero == is_zero[:, :1, :1, :1]).all()
    cells = is_zero[:, 0, 0, 0].view(2, 10, 10, 10, 10)
    assert (cells == cells[:, :, :1, :, :1]).all()
    assert not cells[0].equal(cells[1])


def test_last_cells_and_last_block_may_be_smaller():
    agent = make_small_pixel_agent("mlr", SPECS["dmc"], horizon=5, patch_size=6, mask_ratio=0.25)
    is_visible = agent.objectives["mlr"].sample_masks(torch.Generator().manual_seed(0))
    assert is_visible.shape == (5, 20, 20)
    assert (~is_visible[:, ::6, ::6]).sum((1, 2)).tolist() == [4] * 5
    assert is_visible[0].equal(is_visible[3]) and not is_visible[3].equal(is_visible[4])


@pytest.mark.parametrize("horizon", [1, 5])
def test_loss_equals_a_computation_for_each_window(horizon):
    agent = make_small_pixel_agent("mlr", SPECS["dmc"], horizon=horizon, patch_size=4).double()
    for parameter in agent.parameters():  # so that every network matters, and differs from its target
        nn.init.normal_(parameter, std=0.3)
    windows, random_inputs = sample_windows(agent)
    model, decoder = agent.representation, agent.objectives["mlr"].decoder
    own_inputs = random_inputs["objective/mlr"]

    def encode_image(encoder, image, params, index):
        top, left = params.crop_offset[index]
        scale = 1 + 0.05 * params.noise[index].double().clamp(-2, 2)
        return encoder(image[None, :, top : top + 18, left : left + 18].double() * scale / 255)[0]

    def compute_window_loss(window):
        latent_tokens, action_tokens, targets = [], [], []
        for step, position in enumerate(decoder.position_encoding):
            image = windows.observations[step, window]
            masked = image.masked_fill(~own_inputs["is_visible"][step], 0)
            z = encode_image(model.encoder, masked, own_inputs["online"], (step, window))
            latent_tokens.append(z + position)
            action_tokens.append(decoder.action_embedding(windows.actions[step, window].double()) + position)
            params, row = (random_inputs["future"], step - 1) if step else (own_inputs["first"], 0)
            targets.append(encode_image(model.target_encoder, image, params, (row, window)))
        outputs = decoder.blocks(torch.stack(latent_tokens + action_tokens)[None])[0, :horizon]
        predicted = model.predictor(model.projection(outputs))
        similarity = functional.cosine_similarity(predicted, model.target_projection(torch.stack(targets)))
        return (2 - 2 * similarity).mean()

    expected = torch.stack([compute_window_loss(window) for window in range(agent.window_batch_size)])
    torch.testing.assert_close(compute_losses(agent, windows, random_inputs), expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("method", "cycle_image_count"), [("mlr", 0), ("mlr_cycle", 1)])
def test_each_observation_of_a_window_is_encoded_once(method, cycle_image_count):
    agent = make_small_pixel_agent(method, SPECS["dmc"])
    online_counts, target_counts = [], []
    agent.encoder.register_forward_hook(lambda *call: online_counts.append(len(call[-1])))
    agent.representation.target_encoder.register_forward_hook(
        lambda *call: target_counts.append(len(call[-1]))
    )
    agent.configure_optimizers()
    agent.learn(StepContext(0, 0, None, make_random_replay_buffer(agent.spec, steps=30), seed=0))
    expected_count = agent.batch_size + (16 + cycle_image_count) * agent.window_batch_size
    assert sum(online_counts) == sum(target_counts) == expected_count


def test_discrete_actions_are_rejected():
    with pytest.raises(UserError, match="needs images and continuous actions"):
        make_small_playvirtual(SPECS["atari"], objectives={"mlr": MaskedLatentReconstruction()})
