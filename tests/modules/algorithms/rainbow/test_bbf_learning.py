"""BBF must learn: a known value, and a task from pixels before and after a reset."""

from statistics import fmean

import pytest
import torch

from callbacks import Evaluation
from datamodules import ReplayDataModule, StepContext
from tests.helpers.bbf_agents import make_small_bbf
from tests.helpers.toys import SPECS, ToyTask, fit_agent, make_random_replay_buffer

pytestmark = pytest.mark.slow


def test_constant_reward_gives_its_discounted_sum():
    torch.manual_seed(0)
    replay_buffer = make_random_replay_buffer(SPECS["atari"])
    replay_buffer.rewards.fill_(1)
    settings = {"discount": 0.5, "annealing.initial_discount": 0.25, "resets.period": None}
    agent = make_small_bbf(SPECS["atari"], learning_rate=5e-3, target_tau=0.1, batch_size=8, **settings)
    agent.configure_optimizers()
    for env_step in range(150):
        agent.learn(StepContext(env_step, 0, None, replay_buffer, seed=0))
    q_values = agent.compute_q_values(replay_buffer.gather_observations(torch.arange(40)), None)
    torch.testing.assert_close(q_values, torch.full_like(q_values, 2.0), rtol=0, atol=0.05)


def test_bbf_catches_the_ball_before_and_after_a_reset():
    # The best possible mean return is 1, and random actions earn −0.6.
    torch.manual_seed(0)
    data, evaluation = ReplayDataModule(ToyTask("catch"), 3000, warmup=200), Evaluation(200, every=1500)
    settings = {
        "encoder.init_args.filters": [8, 16],
        "hidden_dim": 64,
        "horizon": 1,
        "batch_size": 16,
        "updates_per_step": 1,
        "learning_rate": 2e-3,
        "max_return": 2.0,
        "target_tau": 0.02,
        "epsilon_steps": 1000,
        "annealing.update_count": 500,
        "resets.period": 1500,
    }
    agent = make_small_bbf(data.spec, **settings)
    fit_agent(agent, data, evaluation)
    scores = [fmean(record["returns"]) for record in evaluation.history]
    assert agent.updates_since_reset == 1500
    assert scores[0] < 0 and scores[1] > 0.9 and scores[2] > 0.9, scores
