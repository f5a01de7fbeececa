"""RunCLI: instantiation, seeding and help."""

import os
import random
import sys

import numpy as np
import pytest
import torch
from lightning import Callback, seed_everything
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos.boring_classes import BoringModel

from benchmarks import train
from benchmarks.config.agents import build_agent
from benchmarks.config.lightning_cli import RunCLI, resolve_config
from benchmarks.config.presets import apply_presets
from modules import StateSAC
from modules.objectives import Prediction
from tests.helpers.suites import load_suite_arguments


def test_named_objective_is_instantiated_with_overridden_init_args(tmp_path):
    (tmp_path / "objective.yaml").write_text(
        "model.objectives.long_horizon: {class_path: modules.objectives.Prediction, init_args: {horizon: 8}}"
    )
    [config] = load_suite_arguments(
        "--config=configs/smoke.yaml",
        "--config",
        tmp_path / "objective.yaml",
        "--model.objectives.long_horizon.init_args.weight=0.5",
    ).run_configs
    agent = RunCLI(resolve_config(config)).model
    assert list(agent.objectives) == ["long_horizon", "prediction", "cycle"]
    assert isinstance(agent.objectives["long_horizon"], Prediction)
    assert (agent.horizon, agent.objectives["long_horizon"].weight.item()) == (8, 0.5)


@pytest.mark.parametrize(
    ("flag", "text"), [("--help", "--model.trajectories_per_action"), ("--print_config", "episodes: 100")]
)
def test_help_and_print_config_show_the_selected_agent(flag, text, capsys):
    with pytest.raises(SystemExit) as exit_info:
        train.main(["--task=pong", flag])
    assert exit_info.value.code == 0
    assert text in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore")
def test_plain_lightning_cli_is_compatible_with_installed_jsonargparse(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    options = {"default_root_dir": str(tmp_path), "max_steps": 2, "enable_progress_bar": False}
    cli = LightningCLI(BoringModel, args={"fit": {"trainer": options}})
    assert cli.trainer.global_step == 2 and list(tmp_path.rglob("config.yaml"))


def sample_global_generators():
    return random.random(), np.random.random(), torch.rand(1).item()


def test_run_cli_seeds_the_weights_and_preserves_the_global_random_state(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    seed_everything(7)
    expected_samples, expected_environment = sample_global_generators(), dict(os.environ)
    seed_everything(7)
    cli = RunCLI(apply_presets({"task": "pendulum", "method": "sac", "seed": 3, "model.hidden_dim": 8}))
    assert (sample_global_generators(), os.environ) == (expected_samples, expected_environment)

    seed_everything(3)
    expected_agent = build_agent(StateSAC, {"hidden_dim": 8}, cli.datamodule.spec)
    torch.testing.assert_close(cli.model.state_dict(), expected_agent.state_dict(), rtol=0, atol=0)


class PrintRandomSamples(Callback):
    def on_fit_start(self, trainer, agent):
        print(os.environ["PL_GLOBAL_SEED"], sample_global_generators())


def test_training_continues_the_random_streams_that_initialized_the_agent(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    options = ["--config=configs/smoke.yaml", "--task=pendulum", "--method=sac", "--seed=3", "--steps=82"]
    callbacks = f"--trainer.callbacks=[{{class_path: {__name__}.PrintRandomSamples}}]"
    assert train.main([*options, callbacks, "--logging.wandb=false", f"--out={tmp_path}"]) == 0

    spec = RunCLI(apply_presets({"task": "pendulum", "method": "sac"})).datamodule.spec
    seed_everything(3)
    StateSAC(spec, hidden_dim=32)
    assert f"3 {sample_global_generators()}" in capsys.readouterr().out
