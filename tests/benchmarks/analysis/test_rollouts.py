"""Rollout predictions, checked with exact models, and their figures."""

import json
import shutil
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import evaluate, train
from benchmarks.analysis.latent_figure import compute_retrieval_errors, draw_latent_rollouts
from benchmarks.analysis.rollout_figure import write_rollout_figure
from benchmarks.analysis.state_figure import compute_errors_by_depth, draw_state_rollouts
from datamodules import EnvSpec
from datamodules.runtime.errors import UserError
from modules.networks.augmentation import Augmentation
from modules.networks.representation import SHARED_NETWORKS, Representation
from modules.objectives import Cycle, Prediction
from modules.objectives.latent_rollouts import predict_latent_rollouts
from modules.world.ensemble import Ensemble
from modules.world.rollout_preview import predict_state_rollouts
from tests.helpers import linear_dynamics
from tests.helpers.processes import read_result
from tests.helpers.stored_policies import get_stored_run, make_policy
from tests.helpers.suites import load_suite_arguments
from tests.helpers.toys import make_small_pixel_agent, make_small_state_agent


def test_exact_state_models_are_drawn_on_the_real_trajectory():
    [(states, actions, _)] = linear_dynamics.sample_trajectories(1, length=50)
    rollouts = predict_state_rollouts(
        states, actions, linear_dynamics.step_forward, linear_dynamics.step_backward
    )
    assert rollouts.start_indices.tolist() == list(range(10, 41))
    *dimension_axes, error_axes = draw_state_rollouts(states.numpy(), rollouts).axes
    for dimension, axes in enumerate(dimension_axes):
        assert {line.get_xdata()[-1] for line in axes.lines if line.get_linewidth() == 1.8} == {0, 20, 22, 42}
        for line in axes.lines:
            np.testing.assert_allclose(line.get_ydata(), states[line.get_xdata(), dimension], atol=1e-4)
    baseline, forward, backward = (line.get_ydata() for line in error_axes.lines)
    assert max(*forward, *backward) < 1e-4 and min(baseline) > 0.1


def test_state_error_is_in_standard_deviations_and_ignores_constant_dimensions():
    states = np.array([[2.0, 7.0], [-2.0, 7.0]] * 3)
    predictions = np.broadcast_to(states[[0, 1]], (3, 2, 2))
    assert compute_errors_by_depth(states, np.array([0, 1]), predictions, direction=1).tolist() == [2, 0]


class PermutationDynamics(nn.Module):
    """Action a moves a one-hot latent from index i to ``table[a, i]``. The actions do not commute."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, z, actions, last_only=False):
        latents = [z]
        for action in actions:
            latents.append(torch.zeros_like(z).scatter(1, self.table[action], latents[-1]))
        return latents[-1:] if last_only else latents[1:]


def predict_permutation_rollouts(objectives, has_exact_backward_model=True):
    table, actions = torch.rand(3, 64).argsort(), torch.randint(3, (12,))
    forward_model = PermutationDynamics(table)
    backward_model = PermutationDynamics(table.argsort() if has_exact_backward_model else table)
    factories = {name: nn.Identity for name in SHARED_NETWORKS if name != "target_encoder"}
    factories |= {"forward_model": lambda: forward_model, "backward_model": lambda: backward_model}
    encoder = nn.Sequential(nn.Flatten(), nn.PReLU())
    model = Representation(EnvSpec((1, 8, 8), 3, True), Augmentation(8, 1), encoder, (64,), factories)
    model.build_networks(*SHARED_NETWORKS)
    first_latent = torch.eye(64)[:1]
    frames = (255 * torch.cat([first_latent, *forward_model(first_latent, actions[:, None])])).byte()
    with torch.no_grad():
        rollouts = predict_latent_rollouts(
            model, objectives, frames.view(-1, 1, 8, 8), actions, torch.Generator()
        )
    return frames.view(-1, 1, 8, 8).numpy(), rollouts


def test_exact_latent_models_retrieve_the_real_frames():
    frames, rollouts = predict_permutation_rollouts([Prediction(4), Cycle(4, 1)])
    errors = compute_retrieval_errors(rollouts)
    assert errors.pop("Constant latent").distances.mean() > 1.5 and len(errors) == 3
    for distances, ranks in errors.values():
        assert distances.shape == (4, 9) and distances.max() < 1e-6 and (ranks == 1).all()
    images = [
        axes.images[0].get_array() for axes in draw_latent_rollouts(frames, rollouts).axes if axes.images
    ]
    real, forward, backward = np.reshape(images, (3, 5, 64)).argmax(-1).tolist()
    assert real == forward == backward and len(set(real)) > 2


def test_wrong_backward_model_raises_only_the_cycle_errors():
    errors = compute_retrieval_errors(predict_permutation_rollouts([Cycle(4, 1)], False)[1])
    assert errors["Forward prediction"].distances.max() < 1e-6
    assert min(errors[f"Cycle, {kind} actions"].distances.mean() for kind in ("real", "random")) > 1.5


def make_toy_policy(method, is_fitted=True):
    if method in ("playvirtual", "spr", "curl"):
        return make_policy(partial(make_small_pixel_agent, method), "toys/Reach-v0", image_size=20)
    policy = make_policy(partial(make_small_state_agent, method), "Pendulum-v1", max_steps=8)
    for module in policy.agent.modules():
        if is_fitted and isinstance(module, Ensemble):
            module.mark_fitted()
    return policy


@pytest.mark.parametrize(
    ("method", "is_bidirectional"),
    [
        ("bmpo", True),
        ("mbpo", False),
        ("pets", False),
        ("slbo", False),
        ("playvirtual", True),
        ("spr", False),
    ],
)
def test_figure_has_the_directions_that_the_method_learns(method, is_bidirectional, tmp_path):
    policy = make_toy_policy(method)
    write_rollout_figure(tmp_path / "rollouts.svg", policy, policy.task, seed=0)
    svg = (tmp_path / "rollouts.svg").read_text()
    assert "<!-- Forward" in svg and ("<!-- Backward" in svg) == is_bidirectional


@pytest.mark.parametrize(
    ("method", "file_name", "message"),
    [
        ("sac", "rollouts.png", "learns no dynamics model"),
        ("curl", "rollouts.png", "learns no dynamics model"),
        ("bmpo", "rollouts.png", "ended before its dynamics model was first fitted"),
        ("bmpo", "rollouts.gif", "must end in .png, .pdf or .svg"),
    ],
)
def test_figure_is_refused_with_the_reason(method, file_name, message, tmp_path):
    policy = make_toy_policy(method, is_fitted=False)
    with pytest.raises(UserError, match=message):
        write_rollout_figure(tmp_path / file_name, policy, policy.task, seed=0)
    assert not list(tmp_path.iterdir())


def test_command_refuses_a_policy_without_its_model(tmp_path):
    policy_path = shutil.copy(f"{get_stored_run('bmpo/hopper')}/policy.pt", tmp_path)
    with pytest.raises(UserError, match=r"policy\.pt does not hold"):
        evaluate.main([str(policy_path), f"--rollouts={tmp_path}/rollouts.png"])


@pytest.mark.parametrize(
    "options",
    [
        "--tasks hopper --methods bmpo --trainer.precision 64-true",
        pytest.param("--tasks alien --methods playvirtual --env.max_steps 60", marks=pytest.mark.slow),
    ],
)
def test_command_draws_a_trained_run_and_reproduces_its_score(options, tmp_path, capsys):
    suite = load_suite_arguments("--config=configs/smoke.yaml", "--logging.wandb=false", *options.split())
    (tmp_path / "run.json").write_text(json.dumps(suite.run_configs[0]))
    assert train.main([f"--config={tmp_path}/run.json", f"--out={tmp_path}"]) == 0
    [run_directory] = tmp_path.glob("*/*/seed1")
    assert evaluate.main([str(run_directory), f"--rollouts={tmp_path}/figures/rollouts.pdf"]) == 0
    assert f"Scored {read_result(run_directory)['score']:.4f} " in capsys.readouterr().out
    assert (tmp_path / "figures/rollouts.pdf").read_bytes().startswith(b"%PDF")
