"""How the pixel learners name their auxiliary objectives, and encode and mask their inputs."""

import numpy as np
import pytest
import torch

from datamodules import StepContext
from datamodules.replay.buffer import ReplayBuffer
from modules.objectives import BackwardPrediction, Prediction
from tests.helpers.toys import (
    ToyTask,
    make_random_replay_buffer,
    make_small_pixel_agent,
    make_small_playvirtual,
    train_on_random_data,
)


def train_with_objective(task, name):
    torch.manual_seed(0)
    agent = make_small_playvirtual(
        ToyTask(task).get_spec(), horizon=0, objectives={name: BackwardPrediction(1)}
    )
    return {key: value.item() for key, value in train_on_random_data(agent, 1)[0].items()}


@pytest.mark.parametrize("task", ["reach", "catch"])
@pytest.mark.parametrize(
    "name", ["value", "action", "future", "online", "values", "train", "total", "critic"]
)
def test_any_objective_name_gives_the_same_training(task, name):
    loss_key = f"loss/{name}_objective" if name in ("total", "critic") else f"loss/{name}"
    expected = train_with_objective(task, "mine")
    expected |= {loss_key: expected["loss/mine"], f"lambda/{name}": expected["lambda/mine"]}
    del expected["loss/mine"], expected["lambda/mine"]
    assert train_with_objective(task, name) == expected


def test_disabled_objective_does_not_lengthen_the_encoded_future():
    agent = make_small_pixel_agent("spr", ToyTask("reach").get_spec(), prediction_weight=0, objectives=None)
    agent.add_objectives({"mine": Prediction(3)})
    image_counts = []
    agent.representation.target_encoder.register_forward_hook(
        lambda *call: image_counts.append(len(call[-1]))
    )
    agent.configure_optimizers()
    agent.learn(StepContext(0, 0, None, make_random_replay_buffer(agent.spec), seed=0))
    assert (agent.horizon, image_counts) == (6, [agent.batch_size, 3 * agent.window_batch_size])


def test_enc_dec_inv_ignores_the_frame_after_a_terminal_step():
    agent = make_small_pixel_agent("enc_dec_inv", ToyTask("reach").get_spec())
    replay_buffer, frames = (
        ReplayBuffer(agent.spec, 100),
        np.random.default_rng(0).integers(256, size=(9, 1, 20, 20), dtype=np.uint8),
    )
    replay_buffer.start_episode(frames[0])
    for index, frame in enumerate(frames[1:]):
        replay_buffer.add_transition(np.zeros(2), 0.0, frame, terminal=index % 2 == 1, reset=index % 2 == 1)
        if index % 2:
            replay_buffer.start_episode(frame)
    rng = torch.Generator().manual_seed(0)
    batch, random_inputs = agent.sample_batch(replay_buffer, rng), agent.sample_random_inputs(rng)
    z = agent.representation.encode(batch.windows.observations[0], random_inputs["online"])
    losses, _ = agent.compute_auxiliary_losses(z, batch.windows, 1.0, random_inputs)
    batch.windows.observations[1] = 0
    is_unchanged = agent.compute_auxiliary_losses(z, batch.windows, 1.0, random_inputs)[0] == losses
    assert is_unchanged.tolist() == (batch.transitions.discount == 0).tolist()
    assert 0 < is_unchanged.sum() < len(losses)
