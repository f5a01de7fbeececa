"""BMPO's additions to MBPO: backward rollouts and MPC."""

import pytest
import torch

from callbacks import Evaluation
from datamodules import EnvSpec, ReplayDataModule
from modules.world.inference import select_actions
from modules.world.simulator import EnsembleSimulator
from tests.helpers.state_agents import train_state_agent
from tests.helpers.toys import ToyTask, fit_agent, make_small_state_agent


def test_bmpo_with_its_additions_disabled_equals_mbpo():
    mbpo, *_ = train_state_agent("mbpo", 3)
    bmpo, *_ = train_state_agent("bmpo", 3, backward_length=0, beta=0, mpc_horizon=0)
    assert all(torch.equal(*pair) for pair in zip(mbpo.parameters(), bmpo.parameters(), strict=True))


def test_minibatch_has_12_real_rows_and_buffer_size_follows_the_schedules():
    schedules = {"forward_length": (0, 2, 1, 3), "backward_length": 1, "backward_scale": 2}
    agent, step_metrics, replay_buffer = train_state_agent(
        "bmpo", 5, batch_size=256, epoch_length=2, refit_period=1, rollouts=10, **schedules
    )
    assert [metrics["rollouts/buffer"] for metrics in step_metrics] == [30, 60, 80, 80, 100]
    agent.buffer.rows.fill_(99)
    batches = agent.sample_batches(replay_buffer, torch.Generator())
    assert (batches[..., 0] != 99).sum(1).tolist() == [12] * agent.updates_per_step


def test_bmpo_trains_with_zero_warmup_and_zero_real_ratio():
    data = ReplayDataModule(ToyTask("steer"), 6, warmup=0)
    agent = make_small_state_agent("bmpo", data.spec, real_ratio=0)
    fit_agent(agent, data, Evaluation(1, every=3))
    assert agent.updates == 6 * agent.updates_per_step


@pytest.mark.parametrize("keep_fallen_starts", [True, False])
def test_transitions_from_terminal_states_are_counted_and_optionally_dropped(keep_fallen_starts):
    spec = EnvSpec((3,), 2, False, termination_rule=lambda states: states[..., 0] > 0.5)
    agent, [metrics], _ = train_state_agent(
        "bmpo", spec=spec, forward_length=0, keep_fallen_starts=keep_fallen_starts
    )
    stored_count = spec.is_terminal(agent.buffer.rows[: len(agent.buffer)]).sum()
    assert 0 < metrics["rollouts/fallen_starts"] < 1
    assert stored_count == round(200 * metrics["rollouts/fallen_starts"].item()) * keep_fallen_starts


def test_mpc_samples_the_first_action_and_then_uses_the_policy_mean(monkeypatch):
    agent, recorded_actions = make_small_state_agent("bmpo", ToyTask("steer").get_spec()), []

    def record_step(simulator, states, actions):
        recorded_actions.append(actions)
        return states[:, 0], states

    monkeypatch.setattr(EnsembleSimulator, "step", record_step)
    agent.plan_action(torch.ones(2), torch.Generator())
    first_actions, second_actions = recorded_actions
    assert len(first_actions.unique(dim=0)) == agent.mpc_candidates
    torch.testing.assert_close(second_actions, select_actions(agent.actor, torch.ones_like(second_actions)))
