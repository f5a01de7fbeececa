"""MBPO's rollout schedules and model buffer, and the termination rule that model-based methods need."""

import pytest
import torch

from datamodules import ReplayDataModule
from datamodules.runtime.errors import UserError
from tests.helpers.state_agents import STATE_SPEC, train_state_agent
from tests.helpers.toys import ToyTask, fit_agent, make_small_state_agent


def get_rollout_lengths(schedule, epochs):
    agent = make_small_state_agent("mbpo", STATE_SPEC, forward_length=schedule)
    return [agent.get_rollout_length("forward", epoch) for epoch in epochs]


def test_rollout_lengths_match_the_papers_schedules():
    assert get_rollout_lengths((1, 5, 1, 5), range(7)) == [1, 1, 2, 3, 4, 5, 5]
    hopper_lengths = get_rollout_lengths((20, 150, 1, 15), range(95))
    increment_epochs = [epoch for epoch in range(1, 95) if hopper_lengths[epoch] > hopper_lengths[epoch - 1]]
    assert increment_epochs == [30, 39, 48, 58, 67, 76, 85]
    assert get_rollout_lengths((20, 100, 1, 25), (24, 60, 100, 200)) == [2, 13, 25, 25]


def test_non_finite_predictions_are_dropped_and_counted():
    agent, _, replay_buffer = train_state_agent("mbpo", forward_length=2)
    assert len(agent.buffer) == 400
    ensemble = agent.ensembles["forward_model"]
    ensemble.layers[-1].bias.data[ensemble.elites[0], 0, 1] = torch.inf
    agent.buffer.set_capacity(0)
    metrics = agent.refill_model_buffer(replay_buffer.frames[:50], 0, torch.Generator())
    assert metrics["rollouts/not_finite"] == 40 + 32 and len(agent.buffer) == 160 + 128
    assert agent.buffer.rows[: len(agent.buffer)].isfinite().all()


@pytest.mark.parametrize("method", ["mbpo", "pets", "slbo"])
def test_termination_without_a_rule_raises(method):
    data = ReplayDataModule(ToyTask("cliff"), 300, warmup=300)
    with pytest.raises(UserError, match="termination_rule"):
        fit_agent(make_small_state_agent(method, data.spec), data)
