"""The networks that each loss trains, in every variant of every ablation suite."""

import pytest
import torch

from benchmarks.config.command_line import parse_command_line
from benchmarks.config.lightning_cli import RunCLI
from benchmarks.config.presets import CONFIG_DIRECTORY
from benchmarks.config.suite import load_suite
from datamodules import StepContext
from modules.algorithms.pixel_sac import agent as sac
from modules.algorithms.rainbow import learner as rainbow
from modules.core import optimization
from tests.helpers.toys import make_random_replay_buffer

PREDICTION = {"prediction": {"f", "h", "g", "q"}}
CYCLE = PREDICTION | {"cycle": {"f", "h", "b", "g", "q"}}
TASKS = {"dmc": "cheetah-run", "atari": "breakout"}


def get_expected_variants(family):
    """Return, by suite and variant, K, M and the networks to which each auxiliary loss backpropagates."""
    k, m = (6, 10) if family == "dmc" else (9, 8)
    baseline, playvirtual, no_objectives = (k, 0, PREDICTION), (k, m, CYCLE), (0, 0, {})
    if family == "dmc":
        counts = {f"virtual_trajectories={count}": count for count in (0, 1, 10, 20, 30)}
    else:
        counts = {f"trajectories_per_action={factor}": 4 * factor for factor in range(4)}
    return {
        "components": {
            "no_prediction": no_objectives,
            "baseline": baseline,
            "baseline_bdm": (k, 0, PREDICTION | {"backward": {"f", "b", "g", "q"}}),
            "playvirtual": playvirtual,
        },
        "horizon": {
            f"{method}-horizon={horizon}": (horizon, *rest[1:]) if horizon else no_objectives
            for method, rest in {"spr": baseline, "playvirtual": playvirtual}.items()
            for horizon in (0, 3, 6, 9, 12)
        },
        "nd": {
            "baseline": baseline,
            "playvirtual_nd": (k, m, PREDICTION | {"cycle": {"f", "b", "g", "q"}}),
            "playvirtual": playvirtual,
        },
        "metric": {
            "baseline": baseline,
            "latent": (k, m, PREDICTION | {"cycle": {"f", "h", "b"}}),
            "projection": playvirtual,
        },
        "trajectories": {
            f"playvirtual-{name}": (k, count, CYCLE) if count else baseline for name, count in counts.items()
        },
    }


def map_parameters_to_networks(agent):
    model = agent.representation
    networks = {
        "f": model.encoder,
        "h": model.forward_model,
        "b": model.backward_model,
        "g": model.projection,
        "q": model.predictor,
    }
    names = {
        parameter: name
        for name, network in networks.items()
        if network is not None
        for parameter in network.parameters()
    }
    return {
        parameter: names.get(parameter, name.split(".")[0])
        for name, parameter in agent.named_parameters()
        if parameter.requires_grad
    }


def record_trained_networks(agent, monkeypatch):
    """Run one update. Return the networks with a gradient, by objective and by optimizer."""
    names, trained_by_objective = map_parameters_to_networks(agent), {}

    def find_trained_networks(loss):
        gradients = torch.autograd.grad(loss.sum(), list(names), retain_graph=True, allow_unused=True)
        return {
            name
            for name, gradient in zip(names.values(), gradients, strict=True)
            if gradient is not None and gradient.any()
        }

    def record_step(loss, optimizer, *args, **kwargs):
        norm = optimization.backward_and_step(loss, optimizer, *args, **kwargs)
        [key] = (key for key, candidate in agent.optimizers_by_name.items() if candidate is optimizer)
        trained_by_optimizer[key] = {
            names[p] for group in optimizer.param_groups for p in group["params"] if p.grad is not None
        }
        return norm

    trained_by_optimizer = {}
    for name, objective in agent.objectives.items():
        objective.weight.fill_(1.0)
        objective.register_forward_hook(
            lambda _, __, loss, name=name: trained_by_objective.update({name: find_trained_networks(loss)})
        )
    for learner in (sac, rainbow):
        monkeypatch.setattr(learner, "backward_and_step", record_step)
    agent.configure_optimizers()
    agent.learn(StepContext(0, 0, None, make_random_replay_buffer(agent.spec, steps=40), seed=0))
    return trained_by_objective, trained_by_optimizer


@pytest.mark.parametrize(
    "path", sorted(CONFIG_DIRECTORY.glob("ablations/[ad]*.yaml")), ids=lambda path: path.stem
)
def test_each_loss_trains_the_expected_networks(path, monkeypatch):
    family, study = path.stem.split("_")
    command = parse_command_line(
        [f"--config={path}", "--config=configs/smoke.yaml", f"--tasks={TASKS[family]}"]
    )
    actual = {}
    for settings in load_suite(command).run_configs:
        agent = RunCLI(settings).model
        trained_by_objective, trained_by_optimizer = record_trained_networks(agent, monkeypatch)
        trajectories = agent.objectives["cycle"].virtual_trajectories if "cycle" in agent.objectives else 0
        actual[settings["variant"] or settings["method"]] = (
            agent.horizon,
            trajectories,
            trained_by_objective,
        )

        auxiliary = set().union(*trained_by_objective.values())
        if family == "atari":
            assert trained_by_optimizer == {"all": {"f", "head"} | auxiliary}  # g is part of the Q head
        else:
            learner = {
                "critic": {"f", "critic"},
                "actor": {"actor_neck", "actor"},
                "temperature": {"log_alpha"},
            }
            assert trained_by_optimizer == learner | ({"auxiliary": auxiliary} if auxiliary else {})
    assert actual == get_expected_variants(family)[study]


@pytest.mark.parametrize(
    ("study", "expected"),
    [
        (
            "components",
            {
                "bmpo": (5, 5, 6),
                "no_backward": (0, 5, 6),
                "no_forward": (5, 0, 6),
                "no_mpc": (5, 5, 0),
                "mbpo": (0, 5, 0),
                "mbpo_equal_length": (0, 10, 0),
            },
        ),
        (
            "backward_length",
            {f"bmpo-backward_scale={x}": (k1, 5, 6) for x, k1 in [(0, 0), (0.5, 3), (1, 5), (2, 10)]},
        ),
        ("backward_loss", dict.fromkeys(["likelihood", "gan"], (5, 5, 6))),
        ("beta", {f"bmpo-beta={beta}": (5, 5, 6) for beta in (0, 0.001, 0.003, 0.01, 0.03, 0.1)}),
    ],
)
def test_bmpo_ablations_have_the_expected_rollout_lengths_and_mpc_horizon(study, expected):
    run_configs = load_suite(
        parse_command_line([f"--config=configs/ablations/mujoco_{study}.yaml"])
    ).run_configs
    agents = {settings["variant"] or settings["method"]: RunCLI(settings).model for settings in run_configs}
    assert {agent.updates_per_step for agent in agents.values()} == {20}
    agents.pop("sac_20_updates", None)
    assert expected == {
        name: (
            agent.get_rollout_length("backward", 60),
            agent.get_rollout_length("forward", 60),
            getattr(agent, "mpc_horizon", 0),
        )
        for name, agent in agents.items()
    }
