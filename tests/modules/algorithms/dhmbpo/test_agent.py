"""DHMBPO's schedule, distribution rollouts, options and learning."""

from dataclasses import replace
from functools import partial
from statistics import fmean
from unittest.mock import Mock, patch

import pytest
import torch

from benchmarks.config.presets import apply_presets
from callbacks import Evaluation
from datamodules import EnvSpec, MuJoCoTask, ReplayDataModule, StepContext
from datamodules.runtime.errors import UserError
from modules import DHMBPO
from modules.algorithms.dhmbpo import DistributionSettings, ModelSettings
from modules.core.workloads import UPDATE_WORKLOAD, StepBudget
from tests.helpers.dhmbpo_agents import make_small_dhmbpo
from tests.helpers.toys import ToyTask, fit_agent, make_random_replay_buffer

SPEC = ToyTask("steer").get_spec()


def make_step(env_step=0, warmup=0, transition_count=80):
    return StepContext(
        env_step, warmup, None, make_random_replay_buffer(SPEC, steps=transition_count), seed=0
    )


def test_update_schedule_matches_the_authors():
    agent = DHMBPO(SPEC)
    agent.configure_optimizers()
    agent.refit_models, agent.run_sampled_update = Mock(return_value={}), Mock(return_value={})
    agent.collect_start_states = Mock()
    warmup = apply_presets({"method": "dhmbpo", "task": "hopper"})["data"]["warmup"]
    step = make_step(warmup=warmup)
    update_counts = {
        env_step + 1: agent.updates
        for env_step in range(warmup, 7000)
        if agent.learn(step._replace(env_step=env_step))
    }
    assert update_counts == {5000: 5000, 6000: 6000, 7000: 7000} and agent.refit_models.call_count == 3
    actor_flags = [call.kwargs["updates_actor"] for call in agent.run_sampled_update.call_args_list]
    assert actor_flags == [False] * 250 + [True] * 5000 + ([False] * 250 + [True] * 1000) * 2
    state_counts = [call.args[1] for call in agent.collect_start_states.call_args_list]
    assert state_counts == [3200, *[5120] * 250, *[3200, *[5120] * 50] * 2] and len(state_counts) == 353


def test_collection_stores_whole_batches_including_the_real_states():
    agent = DHMBPO(SPEC, hidden_dim=8, ensemble=ModelSettings(hidden_dim=8))
    agent.collect_start_states(torch.full((1, 2), 0.25), 3200, torch.Generator().manual_seed(0))
    assert len(agent.buffer) == 5376
    assert (agent.buffer.rows[:5376] == 0.25).all(1).sum() == 256
    assert agent.estimate_buffer_bytes(1) == agent.buffer.rows.nbytes == 51_200 * 2 * 4


@pytest.mark.parametrize(
    ("horizon", "backward_horizon", "expected_states"),
    [(5, 5, [1, 2, 3]), (8, 5, [1, 2, 3, 4, 5]), (2, 1, [2, 3, 4]), (8, 0, [3, 4, 5]), (0, 0, [3])],
)
def test_rollouts_end_before_their_first_terminal_state(horizon, backward_horizon, expected_states):
    """The exact model is s′ = s + 1. Only the states 0 and 6 are terminal, so a mask must stay false."""
    spec = EnvSpec((1,), 1, discrete=False, termination_rule=lambda states: (states[..., 0] - 3).abs() == 3)
    agent = make_small_dhmbpo(spec, distribution=DistributionSettings(horizon, backward_horizon))
    for model in agent.get_models().values():
        model.target_normalizer.mean.fill_(1)
        model.target_normalizer.std.zero_()
    agent.collect_start_states(torch.tensor([[3.0]]), 1, torch.Generator().manual_seed(0))
    states, counts = agent.buffer.rows[: len(agent.buffer)].unique(return_counts=True)
    assert states.tolist() == expected_states and (counts == agent.batch_size).all()


def test_refit_resets_adam_and_keeps_the_start_states():
    agent = make_small_dhmbpo(SPEC, distribution=DistributionSettings(3, 1, period=5, retained_periods=100))
    agent.configure_optimizers()
    agent.learn(make_step(env_step=9, warmup=9))
    first_states = agent.buffer.rows[: len(agent.buffer)].clone()
    agent.learn(make_step(env_step=24, warmup=9))
    step_counts = {
        name: {state["step"].item() for state in optimizer.state.values()}
        for name, optimizer in agent.optimizers_by_name.items()
    }
    expected_counts = {"actor": 15, "temperature": 15, "critic": 18, "backward_policy": 15}
    expected_counts |= {"forward_model": 12, "backward_model": 12}
    assert step_counts == {name: {count} for name, count in expected_counts.items()}
    assert agent.buffer.rows[: len(first_states)].equal(first_states) and agent.updates == 25


@pytest.mark.parametrize("updates_actor", [False, True])
def test_update_changes_only_its_own_networks(updates_actor):
    agent, rng = make_small_dhmbpo(SPEC), torch.Generator().manual_seed(0)
    agent.configure_optimizers()
    initial_weights = {name: weight.clone() for name, weight in agent.named_parameters()}
    agent.update(torch.randn(8, 2), agent.sample_random_inputs(rng), updates_actor)
    changed_modules = {
        name.partition(".")[0]
        for name, weight in agent.named_parameters()
        if not weight.equal(initial_weights[name])
    }
    assert changed_modules == ({"critic", "actor", "log_alpha"} if updates_actor else {"critic"})


def test_refit_subsamples_to_max_transitions():
    agent = make_small_dhmbpo(SPEC, ensemble=ModelSettings(2, 8, max_iterations=3, max_transitions=20))
    step, slots = make_step(), torch.arange(80)
    with patch.object(agent, "update_model") as update_model:
        agent.refit_models(agent.gather_real_transitions(step.replay_buffer, slots), slots, step)
    assert max(len(call.args[1].states) for call in update_model.call_args_list) <= 20


@pytest.mark.parametrize("transition_count", [1, 2])
def test_learning_starts_from_very_few_transitions(transition_count):
    agent = make_small_dhmbpo(SPEC)
    agent.configure_optimizers()
    metrics = agent.learn(make_step(transition_count=transition_count))
    assert "loss/actor" in metrics and all(value.isfinite() for value in metrics.values())


def test_action_repeat_scales_the_update_count():
    agent = make_small_dhmbpo(replace(SPEC, env_steps_per_action=4), refit_period=10)
    agent.configure_optimizers()
    step = make_step(warmup=7)
    update_counts = [agent.updates for index in range(8, 40, 4) if agent.learn(step._replace(env_step=index))]
    assert update_counts == [3, 6, 8]


@pytest.mark.parametrize(
    ("make_invalid", "message"),
    [
        (partial(DHMBPO, SPEC, batch_size=12), "multiple of model.ensemble.members=8, but is 12"),
        (partial(DHMBPO, SPEC, discount=1), "discount must be at least 0 and less than 1"),
        (partial(DHMBPO, SPEC, critics=1), "critics must be at least 2"),
        (partial(DHMBPO, SPEC, training_horizon=0), "training_horizon must be at least 1"),
        (partial(DHMBPO, SPEC, initial_alpha=0), "initial_alpha must be at least"),
        (partial(DHMBPO, ToyTask("reach").get_spec()), "needs states and continuous actions"),
        (partial(ModelSettings, members=1), "members must be at least 2"),
        (partial(DistributionSettings, 3, 4), "backward_horizon must be between 0 and 3"),
    ],
)
def test_invalid_setting_is_named(make_invalid, message):
    with pytest.raises(UserError, match=message):
        make_invalid()


def test_world_size_must_divide_each_members_block():
    with pytest.raises(UserError, match="members=4 is not divisible by 8 devices"):
        make_small_dhmbpo(SPEC).validate_datamodule(ReplayDataModule(ToyTask("steer"), 100), world_size=8)


def test_workloads_run_and_count_their_units():
    agent, step = make_small_dhmbpo(SPEC), make_step()
    agent.configure_optimizers()
    workloads = agent.get_workloads()
    counts = {name: workload.count_units(StepBudget(40, 100, 7)) for name, workload in workloads.items()}
    assert counts == {UPDATE_WORKLOAD: 140, "critic": 7 * 3, "fit": 7 * 2, "rollout": 140 / 5 * 2}
    for workload in workloads.values():
        workload.prepare(step)(step)


def test_model_checkpoint_restores_the_agent_without_its_buffer(tmp_path):
    agent = make_small_dhmbpo(SPEC)
    agent.configure_optimizers()
    agent.learn(make_step())
    torch.save(agent.get_model_checkpoint(), tmp_path / "model.ckpt")
    loaded = DHMBPO.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    states = torch.randn(5, 2)
    assert loaded(states).equal(agent(states)) and loaded.critic.bounds.equal(agent.critic.bounds)
    assert loaded.distribution == agent.distribution and len(loaded.buffer) == 0 < len(agent.buffer)


def test_agent_learns_to_steer_with_backward_rollouts():
    data, evaluation = ReplayDataModule(ToyTask("steer"), 200, warmup=199), Evaluation(episodes=30, every=200)
    ensemble = ModelSettings(2, 32, learning_rate=1e-2, batch_size=32, max_iterations=6)
    settings = {"batch_size": 32, "hidden_dim": 32, "learning_rate": 3e-3, "discount": 0.8}
    fit_agent(make_small_dhmbpo(data.spec, **settings, ensemble=ensemble), data, evaluation)
    initial_score, final_score = (fmean(record["returns"]) for record in evaluation.history)
    assert initial_score < 7 and final_score > 10


@pytest.mark.slow
def test_compiled_learning_matches_eager_learning():
    results = []
    for compile_enabled in False, True:
        torch.manual_seed(0)
        agent = make_small_dhmbpo(SPEC, compile=compile_enabled).double()
        agent.configure_optimizers()
        metrics = agent.learn(make_step(env_step=9, warmup=9))
        assert agent.describe_acceleration()["compile"] == compile_enabled
        results.append((metrics, dict(agent.named_parameters())))
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
def test_agent_swings_up_the_pendulum_after_one_refit():
    data, evaluation = ReplayDataModule(MuJoCoTask("pendulum"), 1000, warmup=999), Evaluation(10, every=1000)
    ensemble = ModelSettings(
        4, hidden_dim=64, batch_size=256, improvement_timeout=50, max_iterations=250, first_refit_scale=1
    )
    agent = DHMBPO(data.spec, refit_period=200, batch_size=64, hidden_dim=64, critics=3, ensemble=ensemble)
    fit_agent(agent, data, evaluation)
    assert fmean(evaluation.history[-1]["returns"]) > -600
