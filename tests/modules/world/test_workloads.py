"""The workloads that the model-based agents declare."""

import pytest

from datamodules import StepContext
from modules.core.workloads import UPDATE_WORKLOAD, StepBudget
from tests.helpers.state_agents import STATE_SPEC
from tests.helpers.toys import make_random_replay_buffer, make_small_state_agent


@pytest.mark.parametrize(
    ("method", "expected_counts"),
    [
        # Two refits, on 40 and 90 transitions, each with two passes in minibatches of 32.
        ("mbpo", {UPDATE_WORKLOAD: 400, "fit": 2 * (2 + 3), "rollout": 2}),
        ("bmpo", {UPDATE_WORKLOAD: 400, "fit": 4 * (2 + 3), "rollout": 4, "plan": 200}),
        ("pets", {"fit": 2 * (2 + 3), "plan": 107}),
        ("slbo", {UPDATE_WORKLOAD: 20, "fit": 200}),
    ],
)
def test_workloads_run_and_count_their_units(method, expected_counts):
    agent = make_small_state_agent(method, STATE_SPEC)
    agent.configure_optimizers()
    step, budget = (
        StepContext(0, 0, None, make_random_replay_buffer(STATE_SPEC), seed=0),
        StepBudget(40, 100, 7),
    )
    workloads = agent.get_workloads()
    assert {name: workload.count_units(budget) for name, workload in workloads.items()} == expected_counts
    for workload in workloads.values():
        workload.prepare(step)(step)
