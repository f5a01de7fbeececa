"""Exploration, target updates, the cycle weight and the non-finite loss check of the pixel agents."""

import math

import pytest
import torch

from callbacks import CycleWarmup
from datamodules import ReplayDataModule
from tests.helpers.toys import ToyTask, fit_agent, make_small_playvirtual, train_on_random_data


def test_rainbow_acts_randomly_until_its_first_update_and_then_greedily():
    agent = make_small_playvirtual(ToyTask("catch").get_spec(), evaluation_epsilon=0.3, updates_per_step=1)
    frames, rng = torch.ones(3000, 1, 20, 20, dtype=torch.uint8), torch.Generator()
    assert agent.act(frames, rng, explore=True).bincount().tolist() == pytest.approx([1000] * 3, abs=120)
    train_on_random_data(agent, 1)
    noisy_greedy_action = agent.compute_q_values(frames[:1], agent.noise).argmax()
    assert (agent.act(frames, rng, explore=True) == noisy_greedy_action).all()
    is_greedy = agent.act(frames, rng, explore=False) == agent.compute_q_values(frames[:1], None).argmax()
    assert is_greedy.float().mean().item() == pytest.approx(0.8, abs=0.04)


def test_q_target_is_copied_once_per_target_period():
    for step_count, is_copied in [(3, False), (4, True)]:
        agent = make_small_playvirtual(ToyTask("catch").get_spec(), target_period=3, updates_per_step=1)
        train_on_random_data(agent, step_count)
        target_weight = agent.q_target[1].value.first.mean.weight
        assert target_weight.equal(agent.head.value.first.mean.weight) == is_copied


def test_cycle_warmup_matches_the_authors_schedule():
    weights = [CycleWarmup().compute_weight(step) for step in (2000, 10_000, 25_000, 40_000, 49_999, 400_000)]
    assert weights == pytest.approx([0.00997, 0.04077, 0.28653, 0.81876, 1, 1], abs=5e-6)


def test_warmup_does_not_change_a_constant_cycle_weight():
    data = ReplayDataModule(ToyTask("reach"), steps=30, warmup=25)
    for warmup in (False, True):
        agent = make_small_playvirtual(data.spec, cycle_weight=0.5)
        fit_agent(agent, data, warmup=warmup)
        assert (agent.updates, agent.objectives["cycle"].weight.item()) == (5, 0.5)


def test_non_finite_loss_raises():
    data = ReplayDataModule(ToyTask("reach"), steps=30, warmup=25)
    with pytest.raises(FloatingPointError, match="loss/auxiliary"):
        fit_agent(make_small_playvirtual(data.spec, prediction_weight=math.inf), data)
