"""Our replay, updates, acting and environment on Atari against the authors', in float64."""

import math
import zlib

import numpy as np
import pytest
import torch

from callbacks import CycleWarmup
from datamodules import AtariTask, EnvSpec, StepContext
from datamodules.replay.buffer import ReplayBuffer
from modules import PlayVirtualRainbow, SPRRainbow
from modules.networks.augmentation import AugmentationParams
from modules.networks.representation import SHARED_NETWORKS
from tests.parity import common
from tests.parity.common import map_layer_weights

REFERENCE = common.load_reference("atari.json")
SIZES, TOLERANCE = REFERENCE["sizes"], 1e-6
PLAYVIRTUAL = {"horizon": SIZES["K"], "virtual_trajectories": SIZES["M"]}
AGENT_CONFIGS = {
    "PlayVirtual": (PlayVirtualRainbow, PLAYVIRTUAL),
    "Latent space": (PlayVirtualRainbow, PLAYVIRTUAL | {"cycle_metric": "latent"}),
    "K = 0": (PlayVirtualRainbow, PLAYVIRTUAL | {"horizon": 0}),
    "Baseline": (SPRRainbow, {"horizon": SIZES["K"]}),
    "Baseline w/o Pred": (SPRRainbow, {"horizon": SIZES["K"], "prediction_weight": 0.0}),
    "Baseline+BDM": (SPRRainbow, {"horizon": SIZES["K"], "backward_weight": 1.0}),
}
METRICS = {"rl": "rl", "pred": "prediction", "cyc": "cycle", "back": "backward", "total": "total"}
SPEC = EnvSpec((4, *REFERENCE["replay"]["frames"][0][1:]), SIZES["A"], True, frame_stack=4, zero_padding=True)


def sample_from_recipe(name, recipe):
    shape, method, *arguments = recipe
    return torch.from_numpy(
        getattr(common.make_random_state(REFERENCE["salt"], name), method)(*arguments, size=shape)
    )


def approx_relative(expected):
    return pytest.approx(expected, rel=TOLERANCE, abs=0)


def map_weights(agent):
    model, weights = agent.representation, map_layer_weights("q.", agent.representation.predictor)
    for index, conv in enumerate(model.encoder.convs.layers, 1):
        weights |= map_layer_weights(f"f.conv{index}.", conv)
    for name, stream in {"value": agent.head.value, "advantage": agent.head.advantage}.items():
        for part, noisy, shape in (("fc1", stream.first, model.latent_shape), ("fc2", stream.second, None)):
            weights |= map_layer_weights(f"{name}.{part}.", noisy.mean, shape, "mu_W", "mu_b")
            weights |= map_layer_weights(f"{name}.{part}.", noisy.sigma, shape, "sigma_W", "sigma_b")
    for name, dynamics in {"h": model.forward_model, "b": model.backward_model}.items():
        for part, module in {"conv1": dynamics.first, "bn": dynamics.norm, "conv2": dynamics.second}.items():
            weights |= map_layer_weights(f"{name}.{part}.", module)
    return weights


def make_random_inputs(prefix, agent):
    inputs = {
        name: sample_from_recipe(f"{prefix}/{name}", recipe)
        for name, recipe in REFERENCE["per_update"].items()
    }
    rows, columns, channels = agent.representation.latent_shape
    noise = []
    for stream in ("value", "advantage"):
        noise.append(
            inputs[f"noise.{stream}.fc1.in"].view(channels, rows, columns).permute(1, 2, 0).flatten()
        )
        noise += [inputs[f"noise.{stream}.{part}"] for part in ("fc1.out", "fc2.in", "fc2.out")]

    def get_params(purpose, rows=slice(None)):
        return AugmentationParams(inputs[f"shift.{purpose}"][rows], inputs[f"intensity.{purpose}"][rows])

    return {
        "noise": torch.cat(noise),
        "online": get_params("online"),
        "choice": get_params("q_choice"),
        "value": get_params("q_target"),
        "future": get_params("target", slice(1, None)),
        "objective/prediction": {},
        "objective/backward": {"last": get_params("backward"), "first": get_params("target", slice(1))},
        "objective/cycle": {"actions": inputs["virtual_actions"], "targets": get_params("cycle_target")},
    }


def make_replay_buffer():
    replay = {name: sample_from_recipe(name, recipe) for name, recipe in REFERENCE["replay"].items()}
    frames = replay["frames"].byte().numpy()[:, None]
    replay_buffer = ReplayBuffer(SPEC, capacity=2 * SIZES["T"])
    replay_buffer.start_episode(frames[0])
    for t in range(SIZES["T"]):
        replay_buffer.add_transition(
            replay["actions"][t],
            replay["rewards"][t],
            frames[(t + 1) % SIZES["T"]],
            t in REFERENCE["done_at"],
            False,
        )
    replay_buffer.priority[: SIZES["T"]] = replay["priorities"]
    return replay_buffer


def test_recipes_reproduce_the_reference_samples():
    first = sample_from_recipe("f.conv1.weight", REFERENCE["weights"]["f.conv1.weight"]).flatten()[:3]
    assert first.tolist() == approx_relative(REFERENCE["first_three_of_f.conv1.weight"])


@pytest.mark.parametrize("gpu_kernels", [False, True])
@pytest.mark.parametrize("name", REFERENCE["cases"])
def test_updates_match_the_authors(name, gpu_kernels):
    case, replay_buffer, warmup = REFERENCE["cases"][name], make_replay_buffer(), CycleWarmup()
    agent_class, settings = AGENT_CONFIGS[case["spec_row"]]
    agent = agent_class(
        SPEC, batch_size=SIZES["B"], return_steps=SIZES["n"], hidden_dim=SIZES["hidden"], **settings
    )
    agent.representation.build_networks(*SHARED_NETWORKS)  # the reference also checks the unused ones
    agent.double().configure_optimizers()
    weights = map_weights(agent)
    before = {key: sample_from_recipe(key, REFERENCE["weights"][key]) for key in weights}
    for key, weight in weights.items():
        weight.value.copy_(before[key].view(weight.value.shape))
    agent.representation.update_targets(1.0)
    agent.noise.copy_(make_random_inputs("init", agent)["noise"])
    agent.executor = common.make_unchecked_executor(gpu_kernels)
    raw, _ = common.record_gradients(agent)
    warmup.attach_agent(agent)

    sampler = agent.make_sampler(replay_buffer)
    assert [sampler.candidate_range[0], sampler.candidate_range[-1]] == case["valid_starts"]
    assert sampler.get_valid_indices().tolist() == list(sampler.candidate_range)

    for index, expected in enumerate(case["updates"]):
        step = StepContext(
            REFERENCE["agent_step"][index],
            warmup=2000,
            episode_return=None,
            replay_buffer=replay_buffer,
            seed=0,
        )
        starts = torch.tensor(case["starts"][index])
        agent.prepare_step(step)
        transitions, _, importance = batch = agent.gather_batch(replay_buffer, starts)
        assert transitions.reward.tolist() == pytest.approx(expected["R"], abs=TOLERANCE)
        assert transitions.discount.tolist() == approx_relative(
            [(1 - done) * 0.99 ** SIZES["n"] for done in expected["D"]]
        )
        for observation, slot in zip(transitions.next_observation, expected["bootstrap_at"], strict=True):
            assert slot is None or observation.equal(replay_buffer.gather_observations(torch.tensor(slot)))
        assert importance.tolist() == approx_relative(expected["w"])

        warmup.set_step(step.env_step)
        metrics, priorities = agent.run_update(
            batch, make_random_inputs(f"u{index}", agent), agent.target_period
        )
        agent.priorities.write_priorities(replay_buffer, starts, priorities)

        for key, expected_value in expected["loss"].items():
            # At K = 0 the authors' total adds the mean of no terms, which is NaN and has no gradient.
            assert metrics[f"loss/{METRICS[key]}"].item() == approx_relative(
                expected["loss"]["rl"] if math.isnan(expected_value) else expected_value
            )
        for module, expected_value in expected["grad_norm"].items():
            assert common.compute_gradient_norm(module, weights, raw["all"]) == approx_relative(
                expected_value
            ), (index, module)
        first_occurrences = [case["starts"][index].index(start) for start in case["starts"][index]]
        assert replay_buffer.priority[starts].tolist() == approx_relative(
            [expected["new_priority"][i] for i in first_occurrences]
        )

    final = case["final"]
    for module in ("f", "value", "advantage", "h", "b", "q"):
        norm, dot = common.measure_weight_change(
            module,
            weights,
            before,
            lambda key: sample_from_recipe(f"probe/{key}", [before[key].shape, "standard_normal"]),
        )
        expected_value = final["change_norm"][module] if module in case["modules"] else 0
        assert norm == approx_relative(expected_value), module
        assert abs(dot - final["change_dot_probe"].get(module, 0)) <= TOLERANCE * expected_value, module
    observation = replay_buffer.gather_observations(torch.tensor([REFERENCE["act_at"]]))
    for key, noise in {"q_acting": agent.noise, "q_evaluation": None}.items():
        assert agent.compute_q_values(observation, noise)[0].tolist() == pytest.approx(
            final[key], abs=TOLERANCE
        )


@pytest.mark.parametrize(
    "run", REFERENCE["environment"]["runs"], ids=lambda run: f"{run['game']}-{run['mode']}-{run['cap']}"
)
def test_the_environment_matches_the_authors(run):
    env = AtariTask(run["game"], max_steps=run["cap"]).make_env(training=run["mode"] == "training")
    noops, stacks, after_reset, steps = iter(REFERENCE["environment"]["noops"]), [], [], []

    def reset_env():
        stacks.append(env.reset(options={"noops": next(noops)})[0].tobytes())
        after_reset.append(zlib.crc32(stacks[-1]))

    reset_env()
    for action in sample_from_recipe(f"env/{run['game']}", [run["steps"], "randint", 0, run["A"]]).tolist():
        observation, score, terminated, truncated, info = env.step(action)
        stacks.append(observation.tobytes())
        steps.append(info | {"score": score, "done": terminated or truncated, "crc": zlib.crc32(stacks[-1])})
        if terminated or truncated:
            reset_env()

    def find_steps(flag):
        return np.flatnonzero([step[flag] for step in steps]).tolist()

    assert env.action_space.n == run["A"]
    assert find_steps("return_ends") == run["done_steps"]
    assert find_steps("done") == run["game_over_steps"]
    assert find_steps("life_lost") == run["life_lost_steps"]
    assert sum(step["learning_reward"] for step in steps) == run["clipped_sum"]
    assert sum(step["score"] for step in steps) == run["score_sum"]
    assert after_reset == run["crc_after_reset"]
    assert {index: steps[int(index)]["crc"] for index in run["crc_after_step"]} == run["crc_after_step"]
    assert zlib.crc32(b"".join(stacks)) == run["crc_all"]
