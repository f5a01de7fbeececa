"""Three updates of our DMC agents against the authors', in float64."""

from itertools import product
from unittest.mock import patch

import numpy as np
import pytest
import torch

from benchmarks.config.lightning_cli import RunCLI
from benchmarks.config.presets import apply_presets
from callbacks import CycleWarmup
from datamodules import DMCTask, EnvSpec
from datamodules.replay.batches import SequenceBatch, TransitionBatch, transitions_to_sequences
from modules import SPRSAC, PlayVirtualSAC
from modules.acceleration import tiling
from modules.algorithms.pixel_sac.agent import Batch
from modules.networks.augmentation import AugmentationParams
from modules.networks.representation import SHARED_NETWORKS
from tests.parity import common
from tests.parity.common import Weight, map_layer_weights

REFERENCE = common.load_reference("dmc.json")
SIZES, TOLERANCE = REFERENCE["sizes"], REFERENCE["tolerance"]["float64"]


def build_curl(spec, horizon, window_batch_size, **sizes):
    """Build the curl preset at the reference file's sizes."""
    settings = {"model": sizes, "method": "curl", "task": "cheetah-run"}
    with patch.object(DMCTask, "get_spec", return_value=spec):
        agent = RunCLI(apply_presets(settings)).model
    assert (agent.spec, agent.augmentation.offset_count) == (spec, 16)
    return agent


METHODS = {
    "playvirtual": (PlayVirtualSAC, {"virtual_trajectories": SIZES["M"]}),
    "latent": (PlayVirtualSAC, {"virtual_trajectories": SIZES["M"], "cycle_metric": "latent"}),
    "spr": (SPRSAC, {}),
    "bdm": (SPRSAC, {"backward_weight": 1.0}),
    "curl": (build_curl, {}),
}
METRICS = {
    "L_Q": "loss/critic",
    "L_pred": "loss/prediction",
    "L_back": "loss/backward",
    "L_cyc": "loss/cycle",
    "lambda_cyc": "lambda/cycle",
    "L_curl": "loss/contrastive",
    "L_aux": "loss/auxiliary",
    "L_pi": "loss/actor",
    "L_alpha": "loss/temperature",
}


def sample_from_recipe(salt, name, recipe):
    bounds = [recipe[key] for key in ("lo", "hi") if key in recipe]
    values = getattr(common.make_random_state(salt, name), recipe["draw"])(*bounds, recipe["shape"])
    return torch.from_numpy(
        values if recipe["draw"] == "randint" else values.astype(np.float32).astype(float)
    )


def sample_probe(salt, name):
    return sample_from_recipe(
        salt, f"probe/{name}", {"draw": "standard_normal", "shape": REFERENCE["weights"][name]["shape"]}
    )


def build_agent(method):
    agent_class, settings = METHODS[method]
    agent = agent_class(
        EnvSpec(tuple(REFERENCE["inputs"]["s"]["shape"][2:]), SIZES["A"], discrete=False),
        filters=SIZES["filters"],
        hidden_dim=SIZES["hidden"],
        batch_size=SIZES["N"],
        window_batch_size=SIZES["B"],
        horizon=SIZES["K"],
        learning_rate=REFERENCE["eta"],
        **settings,
    )
    agent.representation.build_networks(*SHARED_NETWORKS)  # the reference also checks the unused ones
    agent.double().configure_optimizers()
    return agent


def map_weights(agent):
    model, weights = agent.representation, {"log_alpha": Weight(agent.log_alpha, lambda t: t.view(1))}
    for name, encoder in {"f": model.encoder, "f_target": model.target_encoder}.items():
        for index, conv in enumerate(encoder.convs.layers, 1):
            weights |= map_layer_weights(f"{name}.convs.{index}.", conv)
    necks = {"f": model.encoder.neck, "f_target": model.target_encoder.neck, "actor": agent.actor_neck}
    for name, neck in necks.items():
        weights |= map_layer_weights(f"{name}.neck.linear.", neck.linear, model.encoder.convs.output_shape)
        weights |= map_layer_weights(f"{name}.neck.ln.", neck.norm)
    mlps = {
        "actor.mlp": agent.actor.mlp,
        "g": model.projection,
        "g_target": model.target_projection,
        "q": model.predictor,
    }
    for name, mlp in mlps.items():
        for index, linear in enumerate(mlp[::2], 1):
            weights |= map_layer_weights(f"{name}.{index}.", linear)
    for name, dynamics in {"h": model.forward_model, "b": model.backward_model}.items():
        for part, index in {"1": 0, "ln": 1, "2": 3}.items():
            weights |= map_layer_weights(f"{name}.{part}.", dynamics.mlp[index])
    if "contrastive" in agent.objectives:
        weights["W"] = Weight(agent.objectives["contrastive"].bilinear)
    for suffix, critic in {"": agent.critic, "_target": agent.target_critic}.items():
        for critic_index in (0, 1):
            for index, layer in enumerate(critic.mlp[::2], 1):
                name = f"Q{critic_index + 1}{suffix}.{index}"
                weights[f"{name}.weight"] = Weight(
                    layer.weight, lambda t, critic_index=critic_index: t[critic_index].T
                )
                weights[f"{name}.bias"] = Weight(
                    layer.bias, lambda t, critic_index=critic_index: t[critic_index, 0]
                )
    return weights


def make_update_inputs(inputs, agent):
    def get_params(name, rows=slice(None)):
        corner = inputs[f"crop.{name}"]
        return AugmentationParams(corner[rows], inputs.get(f"xi.{name}", torch.ones(len(corner)))[rows])

    discount = torch.full_like(inputs["r"], 0.99)
    batch = Batch(
        TransitionBatch(inputs["s"].byte(), inputs["a"], inputs["r"], discount, inputs["s_next"].byte()),
        SequenceBatch(
            inputs["seq.s"].byte(), inputs["seq.a"], torch.ones(inputs["seq.s"].shape[:2], dtype=torch.bool)
        ),
    )
    if agent.window_batch_size is None:
        batch = batch._replace(windows=transitions_to_sequences(batch.transitions, 0))
    return batch, {
        "objective/contrastive": {"key": get_params("key")},
        "current": get_params("s", None),
        "next": get_params("s_next", None),
        "action": inputs["eps.actor"],
        "next_action": inputs["eps.critic"][None],
        "online": get_params("z0"),
        "future": get_params("t", slice(1, None)),
        "objective/prediction": {},
        "objective/backward": {"last": get_params("wK"), "first": get_params("t", slice(1))},
        "objective/cycle": {"actions": inputs["virtual_a"], "targets": get_params("c")},
    }


def test_curl_takes_its_action_dimension_from_the_file(monkeypatch):
    monkeypatch.setitem(SIZES, "A", SIZES["A"] + 1)
    assert build_agent("curl").actor.mlp[-1].out_features == 2 * SIZES["A"]


@pytest.mark.parametrize("name", REFERENCE["draw_checks"])
def test_recipes_reproduce_the_reference_samples(name):
    salt, recipes = REFERENCE["cases"]["playvirtual"]["salt"], REFERENCE["weights"] | REFERENCE["inputs"]
    values = (
        sample_from_recipe(salt, name, recipes[name])
        if name in recipes
        else sample_probe(salt, name.removeprefix("probe/"))
    )
    actual = {"first": values.flatten()[0].item(), "sum": values.sum().item()}
    assert actual == pytest.approx(REFERENCE["draw_checks"][name], rel=1e-11)


@pytest.mark.parametrize(
    ("name", "kernels"), [*product(REFERENCE["cases"], ["plain", "gpu"]), ("playvirtual", "tiled")]
)
def test_updates_match_the_authors(name, kernels, monkeypatch):
    if kernels == "tiled":  # as the convolutions are computed at the paper's sizes
        monkeypatch.setattr(tiling, "MIN_CHANNEL_COUNT", 1)
        monkeypatch.setattr(tiling, "MIN_TILES_PER_THREAD", 1)
    case = REFERENCE["cases"][name]
    salt, agent, warmup = case["salt"], build_agent(case["method"]), CycleWarmup()
    weights = map_weights(agent)
    before = {
        key: sample_from_recipe(salt, key, REFERENCE["weights"][key]) * case["scale"].get(key, 1)
        for key in weights
    }
    for key, weight in weights.items():
        weight.value.copy_(before[key].view(weight.value.shape))
    inputs = {key: sample_from_recipe(salt, key, recipe) for key, recipe in REFERENCE["inputs"].items()}
    agent.executor = common.make_unchecked_executor(gpu_kernels=kernels == "gpu")
    raw, clipped = common.record_gradients(agent)
    warmup.attach_agent(agent)

    for index, expected in enumerate(case["updates"]):
        agent.updates = expected["n"]
        warmup.set_step(expected["n"] * REFERENCE["R"])
        batch, random_inputs = make_update_inputs(
            {key: values[index] for key, values in inputs.items()}, agent
        )
        metrics = agent.run_update(batch, random_inputs, agent.actor_period)

        for key, expected_value in expected["loss"].items():
            assert abs(metrics[METRICS[key]] - expected_value) <= TOLERANCE["loss"] * max(
                abs(expected_value), 0.01
            ), (index, key)
        gradients = raw | {"aux": raw["auxiliary"], "aux_clipped": clipped["auxiliary"]}
        for stage, modules in expected["grad"].items():
            for module, expected_value in modules.items():
                actual = common.compute_gradient_norm(module, weights, gradients[stage])
                assert abs(actual - expected_value) <= TOLERANCE["grad"] * max(expected_value, 0.01), (
                    index,
                    stage,
                    module,
                )

    for module, expected_value in case["change"].items():
        norm, dot = common.measure_weight_change(module, weights, before, lambda key: sample_probe(salt, key))
        assert abs(norm - expected_value["norm"]) <= TOLERANCE["change_norm"] * expected_value["norm"], module
        assert abs(dot - expected_value["dot"]) <= TOLERANCE["change_dot"] * expected_value["norm"], module
