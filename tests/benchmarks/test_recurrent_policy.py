"""A recurrent agent as a ``Policy``, and its ONNX export."""

import numpy as np
import pytest
import torch

from benchmarks.analysis.onnx_export import export_policy
from datamodules.runtime.errors import UserError
from modules import StateSAC
from modules.core.recurrence import act_recurrently
from tests.helpers.stored_policies import make_policy


class SummingAgent(StateSAC):
    """Its action is 1 plus the sum of the episode's executed actions."""

    is_recurrent = True

    def act(self, observations, rng, explore, policy_states=()):
        initial_state = {"action_sum": torch.zeros(1)}
        return act_recurrently(self, self.act_step, initial_state, observations, rng, explore, policy_states)

    def act_step(self, observations, previous_actions, is_first, state, rng, explore):
        action_sum = state["action_sum"] + previous_actions
        return action_sum + 1, {"action_sum": action_sum}


@pytest.fixture
def policy():
    return make_policy(SummingAgent, "pendulum")


def test_the_state_follows_the_returned_or_reported_actions_until_a_reset(policy):
    observation = np.zeros(3, np.float32)
    assert [policy(observation).item() for _ in range(3)] == [1, 2, 4]
    assert policy(observation, previous_action=[0.5]).item() == 4.5
    assert policy(observation, is_episode_start=True).item() == 1
    policy.reset()
    assert policy(observation, previous_action=[9.0]).item() == 1  # no action leads to a first observation


def test_each_row_of_a_batch_is_its_own_episode(policy):
    observations = np.zeros((2, 3), np.float32)
    policy(observations)
    assert policy(observations, previous_action=[[3], [5]]).tolist() == [[4], [6]]
    assert policy(observations, is_episode_start=[True, False]).tolist() == [[1], [12]]
    with pytest.raises(UserError, match=r"states of 2 episode\(s\), but received 1"):
        policy(observations[0])
    with pytest.raises(UserError, match=r"previous_action must have the shape \(2, 1\), not \(1,\)"):
        policy(observations, previous_action=[3])
    assert policy(observations).tolist() == [[2], [24]]  # a rejected call changes no state


def test_onnx_export_is_refused_before_any_step(policy, tmp_path):
    with pytest.raises(UserError, match=r"^SummingAgent acts on the history of its episode.*$"):
        export_policy(policy, tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())
