"""BMPO's models, updates, MPC, rollouts, tasks and schedules against the authors', in float64.

bmpo.json holds values that the authors' code (hanglai/bmpo, d065cf1) computed in float64 with every random
draw supplied, and a recipe for every input. Set PARITY_DIR to check against another file of the same format.
"""

from dataclasses import replace
from itertools import count
from unittest.mock import patch

import numpy as np
import pytest
import torch

from benchmarks.config.lightning_cli import RunCLI
from benchmarks.config.presets import apply_presets
from datamodules import MuJoCoTask
from datamodules.envs.mujoco import NoTerminationReward
from datamodules.replay.batches import TransitionBatch
from modules.algorithms import bmpo
from modules.world import backward_policy, inference, planners, simulator
from modules.world.ensemble import EnsembleSettings
from modules.world.ensemble_training import fit_ensemble
from modules.world.model_buffer import pack_transitions, unpack_transitions
from tests.parity import common
from tests.parity.common import Weight, map_layer_weights

REFERENCE = common.load_reference("bmpo.json")
SIZES, TOLERANCE = REFERENCE["sizes"], REFERENCE["tolerance"]["float64"]
RECIPES = REFERENCE["weights"] | REFERENCE["inputs"]
METRIC_NAMES = {
    "L_Q": "loss/critic",
    "L_pi": "loss/actor",
    "L_alpha": "loss/temperature",
    "L_backward_policy": "loss/backward_policy",
}


def parametrize_cases(case_type):
    cases = {name: case for name, case in REFERENCE["cases"].items() if case["kind"] == case_type}
    assert cases, case_type
    return pytest.mark.parametrize("case", cases.values(), ids=cases)


def draw(case, name):
    """Return the input, initial weight or ``probe/WEIGHT`` called ``name``, from its recipe."""
    recipe = RECIPES.get(name) or {"draw": "standard_normal", "shape": RECIPES[name.split("/")[1]]["shape"]}
    bounds = [recipe[key] for key in ("lo", "hi") if key in recipe]
    values = getattr(common.make_random_state(case["salt"], name), recipe["draw"])(*bounds, recipe["shape"])
    if recipe["draw"] == "randint":
        return torch.from_numpy(values)
    return torch.from_numpy(values).float().double() * case.get("scale", {}).get(name, 1)


def assert_matches(actual, expected, quantity="value", floor=0.1):
    """Assert that |actual − expected| / max(|expected|, ``floor``) is within ``quantity``'s tolerance."""
    actual, expected = (torch.as_tensor(value, dtype=torch.float64).detach() for value in (actual, expected))
    assert actual.shape == expected.shape
    error = ((actual - expected).abs() / expected.abs().clamp_min(floor)).max().item()
    assert error <= TOLERANCE[quantity]


def map_weights(agent):
    """Return the agent's tensors under the authors' names and in their layouts."""
    weights = {"log_alpha": Weight(agent.log_alpha, lambda tensor: tensor.view(1))}
    for name, mlp in {"actor": agent.actor.mlp, "backward_policy": agent.backward_policy.mlp}.items():
        for number, layer in enumerate(mlp[::2], 1):
            weights |= map_layer_weights(f"{name}.{number}.", layer)
    for suffix, critic in {"": agent.critic, "_target": agent.target_critic}.items():
        for number, layer in enumerate(critic.mlp[::2], 1):
            for index in range(2):
                prefix = f"Q{index + 1}{suffix}.{number}"
                weights[f"{prefix}.weight"] = Weight(
                    layer.weight, lambda tensor, index=index: tensor[index].T
                )
                weights[f"{prefix}.bias"] = Weight(layer.bias, lambda tensor, index=index: tensor[index, 0])
    for direction in "forward", "backward":
        ensemble = agent.ensembles[f"{direction}_model"]
        for number, layer in enumerate(ensemble.layers, 1):
            weights[f"{direction}.{number}.weight"] = Weight(layer.weight)
            weights[f"{direction}.{number}.bias"] = Weight(layer.bias, lambda tensor: tensor[:, 0])
        weights[f"{direction}.bounds.hi"] = Weight(ensemble.max_log_variance)
        weights[f"{direction}.bounds.lo"] = Weight(ensemble.min_log_variance)
        weights[f"{direction}_normaliser.mean"] = Weight(ensemble.normaliser.mean)
        weights[f"{direction}_normaliser.std"] = Weight(ensemble.normaliser.std)
    return weights


def use_tensorflow_epsilon(optimizer):
    """Rescale ε at each step: TensorFlow adds it before Adam's bias correction, and PyTorch after."""
    step_numbers = count(1)

    def set_epsilon(*_):
        epsilon = 1e-8 / (1 - 0.999 ** next(step_numbers)) ** 0.5
        for group in optimizer.param_groups:
            group["eps"] = epsilon

    optimizer.register_step_pre_hook(set_epsilon)


def build_agent(case, **options):
    spec = MuJoCoTask(REFERENCE["rule"]).get_spec()
    agent = bmpo.BMPO(
        replace(spec, observation_shape=(SIZES["O"],), actions=SIZES["A"]),
        batch_size=SIZES["N"],
        hidden_dim=SIZES["hidden"],
        target_entropy=REFERENCE["target_entropy"],
        rollouts=SIZES["B"],
        mpc_candidates=SIZES["candidates"],
        ensemble=EnsembleSettings(
            SIZES["members"], SIZES["elites"], hidden_dim=SIZES["model_hidden"], batch_size=SIZES["N"]
        ),
        **options,
    ).double()
    weights = map_weights(agent)
    for name in REFERENCE["weights"]:
        weights[name].value.copy_(draw(case, name))
    for direction, elites in REFERENCE["elites"].items():
        agent.ensembles[f"{direction}_model"].elites.copy_(torch.tensor(elites))
    for optimizer in agent.configure_optimizers():
        use_tensorflow_epsilon(optimizer)
    return agent


def draw_dataset(case):
    states, actions, rewards, next_states = (draw(case, f"data.{name}") for name in ("s", "a", "r", "s_next"))
    return TransitionBatch(states, actions, rewards, torch.ones_like(rewards), next_states)


def assert_updates_match(case, agent, optimizer, run_update):
    """Check the losses that ``run_update(index)`` returns, the gradients, and the weight changes."""
    weights, gradients = map_weights(agent), {}

    def record_gradients(*_):  # the authors' weight decay is a term of their loss
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                gradients[parameter] = parameter.grad + group["weight_decay"] * parameter.detach()

    optimizer.register_step_pre_hook(record_gradients)
    for index, expected in enumerate(case["expected"]["updates"]):
        losses = run_update(index)
        for name, expected_loss in expected["loss"].items():
            assert_matches(losses[METRIC_NAMES.get(name, name)], expected_loss, "loss", floor=0.01)
        for module, expected_norm in expected["grad"].items():
            norm = common.compute_gradient_norm(module, weights, gradients)
            assert_matches(norm, expected_norm, "grad", floor=0.01)
    assert_weight_changes_match(case, agent)


def assert_weight_changes_match(case, agent):
    weights = map_weights(agent)
    initial_weights = {name: draw(case, name) for name in weights}
    for module, expected in case["expected"]["change"].items():
        norm, dot = common.measure_weight_change(
            module, weights, initial_weights, lambda name: draw(case, f"probe/{name}")
        )
        assert_matches(norm, expected["norm"], "change_norm", floor=0)
        assert_matches(dot - expected["dot"], 0, "change_dot", floor=expected["norm"])


def record_calls(monkeypatch, owner, name):
    """Return a list that receives the positional arguments, keywords and result of each call."""
    function, calls = getattr(owner, name), []

    def record_call(*args, **kwargs):
        calls.append((args, kwargs, function(*args, **kwargs)))
        return calls[-1][-1]

    monkeypatch.setattr(owner, name, record_call)
    return calls


def supply_action_noise(monkeypatch, noises):
    """Make the actor's i-th sample use the first rows of ``noises[i]``."""
    noises = iter(noises)
    monkeypatch.setattr(inference, "sample_normal_like", lambda mean, _: next(noises)[: len(mean)])


def supply_model_draws(monkeypatch, *rollout_noises):
    """Make row i of each rollout's step t use elite (i + t) mod the elite count, and noise [t, i]."""
    steps = iter([step for noises in rollout_noises for step in enumerate(noises)])
    permuted_noises = []

    def make_permutation(row_count, **_):
        step_index, noise = next(steps)
        permutation = ((torch.arange(row_count) + step_index) % SIZES["elites"]).argsort(stable=True)
        permuted_noises.append(noise[permutation % len(noise)])  # the outputs of padding rows are discarded
        return permutation

    monkeypatch.setattr(torch, "randperm", make_permutation)
    monkeypatch.setattr(simulator, "sample_normal_like", lambda mean, _: permuted_noises.pop().view_as(mean))


@pytest.mark.parametrize("name", REFERENCE["draw_checks"])
def test_draws_match_the_reference(name):
    values = draw(REFERENCE["cases"]["forward"], name)
    actual = {"first": values.flatten()[0].item(), "sum": values.sum().item()}
    assert actual == pytest.approx(REFERENCE["draw_checks"][name], rel=1e-11)


@parametrize_cases("ensemble")
def test_ensemble_predictions_and_updates(case):
    agent, name, expected = build_agent(case), f"{case['model']}_model", case["expected"]
    ensemble, optimizer = agent.ensembles[name], agent.optimizers_by_name[name]
    dataset = ensemble.make_training_batch(draw_dataset(case))
    ensemble.normaliser.fit_statistics(dataset.inputs)
    mean, log_variance = ensemble(dataset.inputs[:2].expand(SIZES["members"], -1, -1))
    assert_matches(ensemble.normaliser(dataset.inputs[:2]), expected["normalised"])
    assert_matches(mean, expected["mean"])
    assert_matches(log_variance.exp(), expected["variance"], floor=0)

    def run_update(index):
        batch = dataset.select_rows(draw(case, "data.index")[index])
        decay_loss = sum(
            group["weight_decay"] * parameter.square().sum() / 2
            for group in optimizer.param_groups
            for parameter in group["params"]
        )
        losses = {"L_model": ensemble.compute_loss(batch) + decay_loss, "L_decay": decay_loss}
        ensemble.update(batch, optimizer)
        return losses

    assert_updates_match(case, agent, optimizer, run_update)


@parametrize_cases("refit")
def test_refit(case):
    agent, name, expected = build_agent(case), f"{case['model']}_model", case["expected"]
    ensemble, transitions = agent.ensembles[name], draw_dataset(case)
    permutation = draw(case, "refit.order").argsort()
    with (
        patch("torch.randperm", return_value=permutation),
        patch("torch.randint", return_value=draw(case, "refit.bootstrap")),
        patch("torch.rand", side_effect=draw(case, "refit.shuffle").unbind()),
    ):
        error, update_count = fit_ensemble(
            ensemble, transitions, agent.optimizers_by_name[name], torch.Generator()
        )
    assert (update_count, ensemble.elites.tolist()) == (expected["steps"], expected["elites"])
    holdout_indices = permutation[: ensemble.settings.get_holdout_size(SIZES["D"])]
    holdout = ensemble.make_training_batch(transitions).select_rows(holdout_indices)
    assert_matches(ensemble.compute_member_errors(holdout), expected["holdout"])
    assert_matches(error, expected["elite_holdout"])
    assert_weight_changes_match(case, agent)


@parametrize_cases("backward_policy")
def test_backward_policy_updates(case):
    agent = build_agent(case)

    def run_update(index):
        next_states, actions = draw(case, "s_next")[index], draw(case, "a")[index]
        return agent.backward_policy.update(next_states, actions, None, agent.optimizers_by_name)

    assert_updates_match(case, agent, agent.optimizers_by_name["backward_policy"], run_update)


@parametrize_cases("sac")
def test_sac_updates(case):
    agent = build_agent(case)
    states, actions, rewards, next_states = (draw(case, name) for name in ("s", "a", "r", "s_next"))
    discounts = agent.discount * (1 - draw(case, "terminal").double())
    batches = pack_transitions(TransitionBatch(states, actions, rewards, discounts, next_states))

    def run_update(index):
        noises = {"action": draw(case, "eps.actor")[index], "next_action": draw(case, "eps.critic")[index]}
        return agent.update(batches[index], noises, is_periodic_update=True)

    assert_updates_match(case, agent, agent.optimizers_by_name["sac"], run_update)


@parametrize_cases("starts")
def test_start_state_probabilities(case, monkeypatch):
    agent, expected, metrics = build_agent(case, beta=case["beta"]), case["expected"], {}
    supply_action_noise(monkeypatch, [draw(case, "starts.eps.online"), draw(case, "starts.eps.target")])
    value_calls = record_calls(monkeypatch, bmpo, "estimate_values")
    multinomial_calls = record_calls(monkeypatch, torch, "multinomial")
    next(agent.generate_rollouts(draw(case, "starts.s"), 0, torch.Generator(), metrics))
    values = torch.stack([result for *_, result in value_calls])
    [((probabilities, _), _, _)] = multinomial_calls
    assert_matches(values, [expected["V_online"], expected["V_target"]])
    assert_matches(metrics["beta"], expected["beta_capped"])
    assert_matches(probabilities, expected["probability"], floor=0)


@parametrize_cases("mpc")
def test_mpc(case, monkeypatch):
    agent, expected = build_agent(case, mpc_horizon=case["H"]), case["expected"]
    supply_action_noise(monkeypatch, [draw(case, "mpc.eps.action"), draw(case, "mpc.eps.value")])
    supply_model_draws(monkeypatch, draw(case, "mpc.eps.model"))
    planner_calls = record_calls(monkeypatch, bmpo, "plan_random_shooting")
    return_calls = record_calls(monkeypatch, planners, "compute_rollout_returns")
    action = agent.plan_action(draw(case, "mpc.s"), torch.Generator())
    [(_, planner_arguments, _)], [(_, _, returns)] = planner_calls, return_calls
    assert_matches(planner_arguments["candidates"], expected["candidates"])
    assert_matches(returns, expected["returns"])
    assert returns.argmax() == expected["best"]
    assert_matches(action, expected["action"])


@parametrize_cases("rollouts")
def test_rollouts(case, monkeypatch):
    k1, k2, expected = case["k1"], case["k2"], case["expected"]
    agent = build_agent(
        case, backward_length=k1, forward_length=k2, backward_std=case["backward_std"], beta=0
    )
    backward_noises = iter(draw(case, "rollout.backward.eps.action"))
    monkeypatch.setattr(
        backward_policy, "sample_truncated_normal", lambda shape, _: next(backward_noises)[: shape[0]]
    )
    supply_action_noise(monkeypatch, draw(case, "rollout.forward.eps.action"))
    supply_model_draws(
        monkeypatch, draw(case, "rollout.backward.eps.model")[:k1], draw(case, "rollout.forward.eps.model")
    )
    add_calls = record_calls(monkeypatch, agent.buffer, "add_rows")
    with patch("torch.randint", return_value=draw(case, "rollout.chosen")):
        agent.refill_model_buffer(draw(case, "starts.s"), 0, torch.Generator())

    assert [len(rows) for (rows,), _, _ in add_calls] == expected["rows"]
    states, actions, rewards, discounts, next_states = unpack_transitions(
        agent.buffer.rows[: len(agent.buffer)], SIZES["O"]
    )
    for name, actual in {"s": states, "a": actions, "r": rewards, "s_next": next_states}.items():
        assert_matches(actual, expected["stored"][name])
    assert discounts.tolist() == [0 if terminal else 0.99 for terminal in expected["stored"]["terminal"]]


@parametrize_cases("termination")
def test_termination_rules(case):
    for task, expected in case["expected"]["terminal"].items():
        states = draw(case, f"states.{task.removesuffix('-nt')}")
        assert MuJoCoTask(task).get_spec().is_terminal(states).tolist() == expected, task
    for task, edge_cases in case["expected"]["edges"].items():
        spec = MuJoCoTask(task).get_spec()
        for edge_case in edge_cases:
            state = torch.zeros(spec.observation_shape, dtype=torch.float64)
            state[0] = 0.9
            state[edge_case["index"]] = float(edge_case["value"])
            # Our rule gives the opposite result exactly at the documented departures.
            expected = bool(edge_case["terminal"]) != ("departure" in edge_case)
            assert spec.is_terminal(state[None]).item() == expected, (task, edge_case)


@parametrize_cases("nt_reward")
def test_nt_rewards(case):
    for task, expected in case["expected"]["reward"].items():
        inputs, rewards = [draw(case, f"{task}.{name}").numpy() for name in "qva"], []
        with MuJoCoTask(task).make_env(training=True) as env:
            while not isinstance(env, NoTerminationReward):  # the outer wrappers cast actions to float32
                env = env.env
            for positions, velocities, action in zip(*inputs, strict=True):
                env.reset(seed=0)
                env.unwrapped.set_state(positions, velocities)
                rewards.append(env.step(action)[1])
        assert_matches(np.array(rewards), expected)


@pytest.mark.parametrize("name", REFERENCE["schedules"])
def test_presets_have_the_released_settings_and_schedules(name):
    expected, config = REFERENCE["schedules"][name], {"method": "bmpo", "task": name}
    if "schedule" in expected:
        option_names = {"k1": "backward_length", "k2": "forward_length", "beta": "beta"}
        options = {option_names[key]: schedule for key, schedule in expected["schedule"].items()}
        config |= {"task": "hopper", "model": options}
    cli = RunCLI(apply_presets(config))
    agent = cli.model

    for key, direction in {"k1": "backward", "k2": "forward"}.items():
        lengths = [agent.get_rollout_length(direction, epoch) for epoch in range(expected["epochs"])]
        changes = [[epoch, k] for epoch, k in enumerate(lengths) if epoch == 0 or k != lengths[epoch - 1]]
        assert changes == expected[key]
    for epoch, beta in expected["beta"]:
        assert_matches(agent.beta_schedule.get_value(epoch), beta, floor=0 if beta else 1)
    for epoch, capacity in expected["capacity"]:
        assert agent.get_buffer_capacity(epoch) == capacity
    if "settings" in expected:
        assert expected["settings"] == {
            "steps": cli.datamodule.steps,
            "warmup": cli.datamodule.warmup,
            "epoch_length": agent.epoch_length,
            "refit_period": agent.refit_period,
            "B": agent.rollout_count,
            "H": agent.mpc_horizon,
            "target_entropy": agent.target_entropy,
            "updates_per_step": agent.updates_per_step,
            "real_rows": agent.real_batch_size,
            "model_rows": agent.batch_size - agent.real_batch_size,
            "backward_std": agent.backward_policy.std,
            "backward_window": agent.backward_window,
        }
