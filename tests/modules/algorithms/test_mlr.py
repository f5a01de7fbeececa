"""MLR as an agent. ``test_graphs.py`` covers its capture and resume, and ``test_ranks.py`` two ranks."""

import re

import pytest
import torch
from torch import nn

from benchmarks import evaluate, train
from benchmarks.config.lightning_cli import resolve_config
from benchmarks.config.presets import apply_presets, list_benchmark_tasks
from benchmarks.profiling.operation_counts import count_host_operations
from callbacks import Evaluation
from datamodules import ReplayDataModule, StepContext
from datamodules.runtime.errors import UserError
from modules import MLR
from modules.algorithms.mlr import compute_rate_factor
from modules.core.optimization import get_optimizer_parameters
from modules.objectives import Encoded
from tests.helpers.processes import read_result
from tests.helpers.toys import SPECS, ToyTask, fit_agent, make_random_replay_buffer, make_small_pixel_agent


def test_mlr_learning_rate():
    factors = compute_rate_factor(torch.tensor([0, 3000, 6000, 24_000]), warmup=6000)
    assert factors.tolist() == pytest.approx([0.0005, 0.50025, 1, 0.5], rel=1e-12)


def test_only_the_auxiliary_optimizer_follows_the_schedule():
    agent = make_small_pixel_agent("mlr", SPECS["dmc"], horizon=2, auxiliary_warmup=2, learning_rate=0.01)
    agent.configure_optimizers()
    replay_buffer, optimizers = make_random_replay_buffer(agent.spec, steps=20), agent.optimizers_by_name
    rates = [group["lr"] for group in optimizers["auxiliary"].param_groups]
    for step, factor in enumerate([0.0005, 0.50025, 1, (2 / 3) ** 0.5]):
        metrics = agent.learn(StepContext(step, 0, None, replay_buffer, seed=0))
        assert metrics["auxiliary_rate_factor"].item() == pytest.approx(factor)
        assert [rate.item() for rate in rates] == pytest.approx([0.005 * factor] * 2)  # changed in place
    assert optimizers["critic"].param_groups[0]["lr"] == optimizers["actor"].param_groups[0]["lr"] == 0.01


def test_auxiliary_gradients_are_clipped_together_and_once():
    def compute_gradient(weight):
        torch.manual_seed(0)
        agent = make_small_pixel_agent("mlr", SPECS["dmc"], horizon=2).double()
        agent.objectives["mlr"].weight.fill_(weight)
        agent.configure_optimizers()
        agent.learn(StepContext(0, 0, None, make_random_replay_buffer(agent.spec, steps=20), seed=0))
        parameters = get_optimizer_parameters(agent.optimizers_by_name["auxiliary"])
        return torch.cat([parameter.grad.flatten() for parameter in parameters])

    unclipped = compute_gradient(1e-6)
    assert unclipped.norm() < 10
    torch.testing.assert_close(compute_gradient(1e6), 10 * unclipped / unclipped.norm())


def test_truncated_normal_initialization_excludes_the_actor_and_the_latent_dynamics():
    agent = make_small_pixel_agent("mlr_cycle", SPECS["dmc"])
    model = agent.representation
    networks = model.encoder, model.projection, model.target_projection, model.predictor
    for layer in nn.ModuleList([*networks, agent.objectives["mlr"]]).modules():
        if isinstance(layer, nn.Linear):
            assert 0.018 < layer.weight.abs().max() <= 0.02
            assert layer.bias is None or not layer.bias.any()
    torch.testing.assert_close(model.target_encoder.state_dict(), model.encoder.state_dict(), rtol=0, atol=0)
    actor_weight = agent.actor_neck.linear.weight
    torch.testing.assert_close(actor_weight @ actor_weight.T, torch.eye(50))
    assert model.forward_model.mlp[0].weight.abs().max() > 0.1


@pytest.mark.parametrize("method", ["mlr", "mlr_cycle"])
def test_presets_have_the_authors_settings(method):
    models = [
        resolve_config(apply_presets({"method": method, "task": task}))["model"]
        for task in list_benchmark_tasks()["dmc"]
    ]
    assert [model["mask_block_length"] for model in models] == [8, 4, 4, 8, 8, 8]
    assert [model["learning_rate"] for model in models] == [1e-3, 1e-3, 1e-3, 2e-4, 1e-3, 1e-3]
    keys = "batch_size", "window_batch_size", "horizon", "filters", "decoder_depth", "auxiliary_warmup"
    for model in models:
        assert [model[key] for key in keys] == [512, 128, 16, 64, 2, 6000]
        assert list(model["auxiliary_rates"]) == [0.5, 0.5]


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("horizon", 0),
        ("patch_size", 0),
        ("patch_size", 21),
        ("mask_ratio", 1.5),
        ("mask_block_length", 0),
        ("decoder_depth", 0),
        ("auxiliary_warmup", 0),
    ],
)
def test_option_outside_its_range_is_rejected(option, value):
    with pytest.raises(UserError, match=f"^{option} must be .* not {value}"):
        make_small_pixel_agent("mlr", SPECS["dmc"], **{option: value})


@pytest.mark.parametrize("method", ["mlr", pytest.param("mlr_cycle", marks=pytest.mark.slow)])
def test_agent_step_has_at_most_20_eager_operations_and_one_synchronization(method):
    counts = count_host_operations(resolve_config(apply_presets({"method": method, "task": "reacher-easy"})))
    assert 0 < counts["eager_ops_per_step"] <= 20
    assert counts["host_syncs_per_step"] == 1


def measure_reconstruction(agent, replay_buffer):
    """Return MLR's loss, and its loss for the targets of other windows. After a collapse they are equal."""
    agent.window_batch_size, rng = 64, torch.Generator().manual_seed(0)
    windows, random_inputs = agent.sample_batch(replay_buffer, rng).windows, agent.sample_random_inputs(rng)
    model, objective = agent.representation, agent.objectives["mlr"]

    def compute_loss():
        encoded = Encoded(model, windows, None, None, random_inputs["future"])
        return objective(encoded, random_inputs["objective/mlr"]).mean().item()

    loss = compute_loss()
    with model.target_projection.register_forward_hook(lambda *call: call[-1].roll(1, dims=1)):
        return loss, compute_loss()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mlr", "mlr_cycle"])
def test_mlr_reaches_the_goal_and_reconstructs_masked_latents(method):
    # The best possible mean return is 11.48, and standing still earns 4.
    data, evaluation = ReplayDataModule(ToyTask("reach"), 2600, warmup=200), Evaluation(200, every=None)
    settings = {"horizon": 4, "patch_size": 2, "mask_block_length": 2, "auxiliary_warmup": 500}
    agent = make_small_pixel_agent(method, data.spec, discount=0.8, **settings)
    fit_agent(agent, data, evaluation)
    loss, mismatched_loss = measure_reconstruction(agent, data.replay_buffer)
    assert evaluation.score > 10
    assert loss < 0.5 * mismatched_loss


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mlr", "mlr_cycle"])
def test_saved_policy_and_model_load(method, tmp_path, capsys):
    assert train.main(["--config=configs/smoke.yaml", f"--method={method}", f"--out={tmp_path}"]) == 0
    run_directory = tmp_path / method / "cartpole-swingup/seed1"
    result = read_result(run_directory)
    agent = MLR.load_from_checkpoint(run_directory / "model.ckpt")
    assert agent.auxiliary_step_count == result["updates"] > 0

    rollout_options = [f"--rollouts={tmp_path / 'rollouts.png'}"] if method == "mlr_cycle" else []
    assert evaluate.main([str(run_directory), *rollout_options]) == 0
    score = float(re.search(r"Scored (\S+)", capsys.readouterr().out)[1])
    assert score == pytest.approx(result["score"], abs=1e-4)
    assert (tmp_path / "rollouts.png").exists() == bool(rollout_options)
