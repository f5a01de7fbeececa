"""Constructor arguments as plain data, and load_from_checkpoint."""

import subprocess
import sys

import pytest
import torch

from datamodules import GymTask, MuJoCoTask
from datamodules.runtime.errors import UserError
from modules import PETS, SPRRainbow, StateSAC
from modules.objectives import Prediction
from tests.helpers.toys import (
    SMALL_SIZES,
    SPECS,
    ToyTask,
    make_small_state_agent,
)


@pytest.mark.parametrize("method", ["bmpo", "pets", "slbo"])
def test_model_checkpoint_restores_settings_objects_and_the_termination_rule(method, tmp_path):
    agent = make_small_state_agent(method, MuJoCoTask("hopper").get_spec())
    torch.save(agent.get_model_checkpoint(), tmp_path / "model.ckpt")
    loaded = type(agent).load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    assert (loaded.spec, loaded.hparams) == (agent.spec, agent.hparams)
    torch.testing.assert_close(list(loaded.parameters()), list(agent.parameters()), rtol=0, atol=0)


def test_user_termination_rule_is_requested_instead_of_ignored(tmp_path):
    spec = GymTask("Pendulum-v1", termination_rule="examples.tightrope.has_fallen").get_spec()
    torch.save(make_small_state_agent("pets", spec).get_model_checkpoint(), tmp_path / "model.ckpt")
    with pytest.raises(UserError, match=r"examples\.tightrope\.has_fallen"):
        PETS.load_from_checkpoint(tmp_path / "model.ckpt").spec.is_terminal(torch.zeros(1, 3))
    assert PETS.load_from_checkpoint(tmp_path / "model.ckpt", spec=spec).spec == spec


def test_checkpoint_restores_objectives_but_imports_nothing(tmp_path):
    agent = SPRRainbow(SPECS["atari"], 2, objectives={"long": Prediction(4, weight=0.5)}, **SMALL_SIZES[True])
    checkpoint = agent.get_model_checkpoint()
    torch.save(checkpoint, tmp_path / "model.ckpt")
    loaded = SPRRainbow.load_from_checkpoint(tmp_path / "model.ckpt")
    assert {name: item.horizon for name, item in loaded.objectives.items()} == {"long": 4, "prediction": 2}
    assert (
        checkpoint["hyper_parameters"]["objectives"]["long"]["class_path"] == "modules.objectives.Prediction"
    )

    for class_path in "this.Zen", f"{subprocess.__name__}.Popen":
        checkpoint["hyper_parameters"]["objectives"]["long"]["class_path"] = class_path
        torch.save(checkpoint, tmp_path / "model.ckpt")
        with pytest.raises(UserError, match="is not an imported objective"):
            SPRRainbow.load_from_checkpoint(tmp_path / "model.ckpt")
    assert "this" not in sys.modules


def test_subclass_hyperparameters_are_those_that_its_constructor_accepts():
    class FixedWidth(StateSAC):
        def __init__(self, spec, scale=2):
            super().__init__(spec, hidden_dim=4 * scale)

    class Forwarding(StateSAC):
        def __init__(self, spec, scale=2, **kwargs):
            super().__init__(spec, hidden_dim=4 * scale, **kwargs)
            self.save_hyperparameters()

    spec = ToyTask("steer").get_spec()
    assert FixedWidth(spec).hparams.keys() == {"spec", "scale"}
    for agent in FixedWidth(spec, 3), Forwarding(spec, 3, tau=0.5):
        rebuilt = type(agent)(**agent.hparams)
        assert (rebuilt.hidden_dim, rebuilt.tau, rebuilt.spec) == (12, agent.tau, spec)
