"""Rainbow on vector observations."""

from functools import partial

import pytest
import torch

from callbacks import Evaluation
from datamodules import ReplayDataModule
from datamodules.runtime.errors import UserError
from modules import Rainbow
from modules.networks.augmentation import StateAugmentation
from modules.objectives import EncDecInv, MapContrastive, Reconstruction
from tests.helpers import graph_cases
from tests.helpers.encoders import StateCatchTask, make_encoder_agent
from tests.helpers.toys import fit_agent

TASK = StateCatchTask("catch")


def test_every_view_of_a_state_is_the_unrounded_state():
    augmentation, states = StateAugmentation(), torch.randn(3, 4, 5)
    params = augmentation.sample_params((2, 3, 4), torch.Generator())
    views = augmentation.augment_and_encode(lambda x: x, states, params, torch.bfloat16)
    assert views.equal(torch.stack([states, states]))


def test_emulated_graphs_train_and_resume_playvirtual_identically_to_eager_code(tmp_path, monkeypatch):
    monkeypatch.setattr(graph_cases, "ToyTask", StateCatchTask)
    train_case = partial(graph_cases.train_case, "catch", partial(make_encoder_agent, None))
    agents, actual = train_case("emulate", checkpoint_directory=tmp_path)
    torch.testing.assert_close(actual, train_case(False)[1], rtol=0, atol=0)
    assert actual["metrics"][graph_cases.STEP_COUNT]["loss/cycle"] > 0
    for acceleration in (agent.describe_acceleration() for agent in agents):
        assert (acceleration["cuda_graph"], acceleration["fallback_reasons"]) == ("emulate", [])


@pytest.mark.parametrize("objective_class", [MapContrastive, Reconstruction, EncDecInv])
def test_objective_that_requires_images_is_rejected(objective_class):
    with pytest.raises(UserError, match="requires images, but the task has vector observations"):
        Rainbow(TASK.get_spec(), objectives={"extra": objective_class()})


@pytest.mark.parametrize("filters", [[], [8, 0]])
def test_invalid_layer_widths_are_rejected(filters):
    with pytest.raises(UserError, match="positive layer widths"):
        Rainbow(TASK.get_spec(), filters=filters)


@pytest.mark.slow
def test_rainbow_learns_to_catch_the_ball_from_states():
    # The best possible mean return is 1, and random actions earn −0.6.
    data, evaluation = ReplayDataModule(TASK, 2400, warmup=200), Evaluation(200, every=None)
    settings = {"learning_rate": 2e-3, "sigma": 0.5, "max_return": 1.0, "atoms": 11, "updates_per_step": 1}
    fit_agent(Rainbow(data.spec, hidden_dim=32, return_steps=3, **settings), data, evaluation)
    assert evaluation.score > 0.9
