"""A representation holds only the networks that are used, and checkpoints that hold all of them resume."""

import shutil

import pytest
import torch

from benchmarks import train
from callbacks import Checkpoints
from datamodules import ReplayDataModule
from modules.networks.representation import SHARED_NETWORKS
from modules.objectives import Prediction
from tests.helpers.paths import FORMAT1_FIXTURES
from tests.helpers.processes import read_result
from tests.helpers.toys import (
    PRESETS,
    SPECS,
    ToyTask,
    fit_agent,
    make_small_pixel_agent,
    train_on_random_data,
)


@pytest.mark.parametrize(("family", "method"), PRESETS)
def test_every_trainable_parameter_gets_a_gradient(family, method):
    sizes = {"first_updates": 1} if family == "dmc" else {}
    agent = make_small_pixel_agent(method, SPECS[family], **sizes)
    train_on_random_data(agent, 1)
    unused_names = [
        name
        for name, parameter in agent.named_parameters()
        if parameter.requires_grad and parameter.grad is None
    ]
    assert unused_names == []


def test_subclass_of_an_objective_gets_all_networks_unless_it_lists_them():
    class Subclass(Prediction):
        pass

    assert "backward_model" not in Prediction.required_networks
    assert Subclass.required_networks == SHARED_NETWORKS


@pytest.mark.parametrize(
    ("task", "method"),
    [("catch", "der"), ("catch", "curl"), ("catch", "spr"), ("reach", "curl"), ("reach", "spr")],
)
def test_checkpoint_with_unused_networks_resumes_exactly(task, method, tmp_path):
    def train_agent(steps, has_all_networks, **options):
        torch.manual_seed(0)
        data = ReplayDataModule(ToyTask(task), steps, warmup=60)
        agent = make_small_pixel_agent(method, data.spec)
        if has_all_networks:
            agent.representation.build_networks(*SHARED_NETWORKS)
        fit_agent(agent, data, Checkpoints(keep=True), enable_checkpointing=True, **options)
        return agent.state_dict()

    expected = train_agent(72, True, default_root_dir=tmp_path / "uninterrupted")
    train_agent(66, True, default_root_dir=tmp_path)
    actual = train_agent(72, False, default_root_dir=tmp_path, ckpt_path=tmp_path / "checkpoint.ckpt")
    assert actual.keys() < expected.keys()
    torch.testing.assert_close(actual, {key: expected[key] for key in actual}, rtol=0, atol=0)


def test_der_run_of_format_1_extends(tmp_path):
    stored_directory = FORMAT1_FIXTURES / "unused_networks/der/breakout/seed1"  # written by release c7819cd
    run_directory = shutil.copytree(stored_directory, tmp_path / "der/breakout/seed1")
    assert train.main([f"--config={run_directory}/config.yaml", "--steps=40"]) == 0
    result = read_result(run_directory)
    assert (result["resumed_from"], result["updates"]) == ([32], read_result(stored_directory)["updates"] + 8)
