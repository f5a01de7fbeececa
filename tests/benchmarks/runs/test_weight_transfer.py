"""``--init_from`` loads the matching weights of another run, and none of its state."""

import shutil

import pytest
import torch

from benchmarks import run as run_command
from benchmarks import train
from benchmarks.config.lightning_cli import RunCLI
from benchmarks.config.presets import apply_presets, merge_run_layers
from benchmarks.runs.directory import RunDirectory
from benchmarks.runs.init_source import resolve_init_source
from benchmarks.runs.model_file import compute_file_sha256, save_model
from benchmarks.runs.weight_transfer import transfer_weights
from datamodules.runtime.errors import UserError
from tests.helpers.processes import read_result
from tests.helpers.small_runs import SAC_SMALL_RUN, SHARED_OPTIONS, get_tensors, read_model_weights


def build_small_agent(method, task, **options):
    settings = merge_run_layers({"smoke": True, "method": method, "task": task}, {"model": options})
    return RunCLI(apply_presets(settings)).model


def save_perturbed_agent(agent, directory, only_policy=False):
    """Change every tensor of ``agent``, save it in ``directory``, and return the saved tensors."""
    weights = get_tensors(agent.state_dict())
    for tensor in weights.values():
        tensor.copy_(~tensor if tensor.dtype == torch.bool else tensor + 1 + torch.rand(tensor.shape))
    if only_policy:
        torch.save({"weights": agent.get_policy_state_dict()}, directory / "policy.pt")
    else:
        save_model(agent, directory)
    return weights


@pytest.mark.parametrize("only_policy", [False, True])
def test_encoder_transfers_to_a_game_with_more_actions(only_policy, tmp_path):
    weights = save_perturbed_agent(build_small_agent("playvirtual", "breakout"), tmp_path, only_policy)
    agent, new_agent = (build_small_agent("playvirtual", "pong", target_period=2) for _ in range(2))
    summary = transfer_weights(agent, resolve_init_source(str(tmp_path)))

    actual, initial = agent.state_dict(), new_agent.state_dict()
    for name, tensor in actual.items():
        if name.startswith("representation.encoder."):
            assert torch.equal(tensor, weights[name])
        elif name.startswith("objectives.") or name == "noise" or name.endswith("num_batches_tracked"):
            assert torch.equal(tensor, initial[name])
    representation = agent.representation
    pairs = [
        (representation.target_encoder, representation.encoder),
        (representation.target_projection, representation.projection),
        (agent.q_target, agent._get_q_network()),
    ]
    for target, online in pairs:
        torch.testing.assert_close(target.state_dict(), online.state_dict(), rtol=0, atol=0)
    assert "representation.encoder 6/6" in summary
    assert ("representation.forward_model" in summary.partition("Newly initialized")[2]) == only_policy


def test_world_model_transfers_without_its_fitted_flag(tmp_path):
    weights = save_perturbed_agent(build_small_agent("bmpo", "pendulum"), tmp_path)
    agent = build_small_agent("bmpo", "pendulum")
    transfer_weights(agent, resolve_init_source(str(tmp_path)))
    ensemble = agent.ensembles["forward_model"]
    assert not (ensemble.fitted or ensemble.is_fitted or agent.updates)
    assert ensemble.elites.tolist() == list(range(len(ensemble.elites)))
    for name, tensor in get_tensors(agent.state_dict()).items():
        if tensor.is_floating_point():
            assert torch.equal(tensor, weights[name.removeprefix("target_")]), name


def test_source_is_recorded_identifies_the_run_and_is_not_needed_to_resume(tmp_path, capsys):
    source = SAC_SMALL_RUN.train_agent(tmp_path / "source", "--seed=1")
    source_weights, source_sha256 = read_model_weights(source), compute_file_sha256(source / "model.ckpt")
    options = [f"--init_from={source}", "--steps=30"]
    run_directory = SAC_SMALL_RUN.train_agent(tmp_path / "out", *options, "--trainer.max_steps=1")
    assert "note: Loaded tensors from" in capsys.readouterr().out
    assert RunDirectory(run_directory).read_config()["init_from"] == {
        "path": str(source),
        "sha256": source_sha256,
    }
    weights = torch.load(run_directory / "checkpoint.ckpt")["state_dict"]
    initial_weights = build_small_agent("sac", "pendulum").state_dict()
    name = next(name for name in weights if name.startswith("actor"))
    assert torch.dist(weights[name], source_weights[name]) < torch.dist(weights[name], initial_weights[name])

    for other_options in [], [f"--init_from={source}/policy.pt"]:
        with pytest.raises(UserError, match=f"init_from: stored {source_sha256[:16]}"):
            SAC_SMALL_RUN.train_agent(tmp_path / "out", *other_options)
    shutil.rmtree(source)
    SAC_SMALL_RUN.train_agent(tmp_path / "out", *options, "--trainer.max_steps=2")
    assert train.main([f"--config={run_directory}/config.yaml"]) == 0
    assert read_result(run_directory)["resumed_from"] == [21, 22]


@pytest.mark.parametrize(
    ("file_name", "message"),
    [("model.ckpt", "No layer of init_from"), ("missing", "is not a finished run"), ("text", "is damaged")],
)
@pytest.mark.parametrize("command", [train, run_command])
def test_unusable_source_is_rejected_before_anything_is_written(command, file_name, message, tmp_path):
    torch.save({"state_dict": {"log_alpha": torch.zeros(())}}, tmp_path / "model.ckpt")
    (tmp_path / "text").write_text("text")
    with pytest.raises(UserError, match=message):
        command.main([*SAC_SMALL_RUN.get_arguments(tmp_path / "out"), f"--init_from={tmp_path / file_name}"])
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_suite_initializes_a_new_task_on_two_ranks_as_on_one(tmp_path, capsys):
    source = SAC_SMALL_RUN.train_agent(tmp_path / "source")
    options = ["--methods=sac", "--tasks=hopper", "--steps=28", "--data.warmup=20", f"--init_from={source}"]
    for devices in 1, 2:
        trainer_options = [f"--trainer.devices={devices}", "--trainer.precision=64"]
        assert (
            run_command.main([*SHARED_OPTIONS, *options, *trainer_options, f"--out={tmp_path}/{devices}"])
            == 0
        )
        assert "sac/hopper/seed1: note: Loaded tensors from" in capsys.readouterr().out
    expected, actual = (read_model_weights(tmp_path / f"{devices}/sac/hopper/seed1") for devices in (1, 2))
    torch.testing.assert_close(actual, expected, rtol=1e-9, atol=1e-9)
