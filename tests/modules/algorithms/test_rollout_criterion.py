"""The rollout criteria in MBPO and BMPO, and the suite that compares them."""

from itertools import pairwise

import pytest
import torch

from benchmarks.config.lightning_cli import RunCLI
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import UserError
from modules.world.ensemble import EnsembleSettings
from modules.world.truncation import TruncationSettings
from tests.helpers.state_agents import STATE_SPEC, train_state_agent
from tests.helpers.suites import load_suite_arguments
from tests.helpers.toys import make_small_state_agent

MEASURES = ["disagreement", "cycle", "variance"]


@pytest.mark.parametrize("criterion", ["length", *MEASURES])
def test_matched_rollouts_have_the_scheduled_mean_length_in_both_directions(criterion):
    agent, [metrics], _ = train_state_agent(
        "bmpo",
        rollout_criterion=criterion,
        truncation=TruncationSettings(match_length=True),
        forward_length=3,
        backward_length=2,
    )
    assert (metrics["mean_length/forward"], metrics["mean_length/backward"]) == (3, 2)
    assert len(agent.buffer) == len(agent.buffer.rows) == 5 * 200
    assert ("threshold/backward" in metrics) == (criterion != "length")


@pytest.mark.parametrize("criterion", MEASURES)
def test_rows_expire_after_one_epoch(criterion):
    agent, metrics, replay_buffer = train_state_agent(
        "mbpo", 4, rollout_criterion=criterion, epoch_length=2, refit_period=1
    )
    row_counts = [round(200 * step["mean_length/forward"].item()) for step in metrics]
    assert min(row_counts) > 0 and len(set(row_counts)) > 1
    expected_sizes = [row_counts[0], *map(sum, pairwise(row_counts))]
    assert [step["rollouts/buffer"] for step in metrics] == expected_sizes
    assert ("backward_model" in agent.ensembles) == (criterion == "cycle")
    transitions = agent.gather_real_transitions(replay_buffer, Sampler(replay_buffer).get_valid_indices())
    expected_std = (transitions.next_observation - transitions.observation).std(0, correction=0)
    torch.testing.assert_close(agent.step_normalizer.std, expected_std)


@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_cycle_error_takes_each_step_back_with_the_opposite_ensemble(direction):
    agent = make_small_state_agent("bmpo", STATE_SPEC, rollout_criterion="cycle")
    for name, ensemble in agent.ensembles.items():
        # Each predicts a constant s′ − s. Only the ensemble that takes the step back may be noisy.
        is_stepping = name == f"{direction}_model"
        ensemble.layers[-1].weight.data.zero_()
        ensemble.layers[-1].bias.data[:, 0, 1] = 1 if is_stepping else 3
        ensemble.min_log_variance.data.fill_(-50 if is_stepping else 0)
        ensemble.layers[-1].bias.data[:, 0, 4:] = -50
    agent.step_normalizer.std.fill_(0.5)
    metrics = agent.refill_model_buffer(torch.zeros(10, 3), 0, torch.Generator())
    assert metrics[f"threshold/{direction}"].item() == pytest.approx((2 / 0.5) ** 2)


def test_agent_learns_from_real_data_if_no_step_is_below_the_threshold():
    agent, [metrics], _ = train_state_agent(
        "bmpo", rollout_criterion="variance", truncation=TruncationSettings(threshold_scale=0)
    )
    assert agent.buffer.is_empty and metrics["mean_length/forward"] == metrics["mean_length/backward"] == 0
    assert all(value.isfinite() for value in metrics.values())


@pytest.mark.parametrize(
    ("criterion", "message"), [("cycles", "not cycles"), ("disagreement", r"ensemble\.members")]
)
def test_invalid_criterion_is_rejected(criterion, message):
    with pytest.raises(UserError, match=message):
        make_small_state_agent(
            "mbpo", STATE_SPEC, rollout_criterion=criterion, ensemble=EnsembleSettings(1, 1)
        )


def test_suite_compares_three_criteria_at_equal_length():
    suite = load_suite_arguments("--config=configs/ablations/mujoco_rollout_criterion.yaml")
    agents = [RunCLI(config).model for config in suite.run_configs]
    assert len(suite.seeds) == 5
    assert [agent.rollout_criterion for agent in agents] == ["length", "cycle", "variance"]
    assert all(agent.truncation.match_length for agent in agents[1:])
    assert len({(agent.get_total_rollout_length(0), agent.get_buffer_capacity(0)) for agent in agents}) == 1
