"""XQC through the Trainer and through the commands."""

import re
from statistics import fmean

import numpy as np
import pytest
import torch

from benchmarks import evaluate, train
from benchmarks.policy import load_policy
from callbacks import Evaluation
from datamodules import ReplayDataModule
from datamodules.replay.samplers import Sampler
from tests.helpers.processes import read_result
from tests.helpers.state_variants import make_small_xqc
from tests.helpers.toys import ToyTask, fit_agent


def test_xqc_learns_to_steer():
    # The best possible mean return is 11.48, and standing still earns 4.
    data, evaluation = ReplayDataModule(ToyTask("steer"), 350, warmup=100), Evaluation(30, every=350)
    settings = {"batch_size": 64, "critic_dim": 32, "learning_rate": 3e-3, "discount": 0.8, "tau": 0.05}
    fit_agent(make_small_xqc(data.spec, **settings), data, evaluation)
    initial_score, final_score = (fmean(record["returns"]) for record in evaluation.history)
    assert initial_score < 6 and final_score > 10


def test_reward_scale_covers_every_step_and_the_actor_steps_on_every_third_update():
    data = ReplayDataModule(ToyTask("cliff"), 50, warmup=40)
    agent = make_small_xqc(data.spec, discount=0.9)
    fit_agent(agent, data)
    replay_buffer, running_returns = data.replay_buffer, [0.0]
    assert replay_buffer.terminal.any()
    for row in Sampler(replay_buffer).get_valid_indices():
        carried_return = 0 if replay_buffer.reset[row] else 0.9 * running_returns[-1]
        running_returns.append(carried_return + replay_buffer.rewards[row].item())
    assert agent.reward_scaler.step_count == len(running_returns[1:]) == 50
    assert agent.reward_scaler.compute_scale().item() == pytest.approx(np.std(running_returns[1:]))
    assert (agent.updates, agent.critic_step_count, agent.actor_step_count) == (20, 20, 7)


def test_saved_policy_reproduces_the_runs_score(tmp_path, capsys):
    arguments = ["--config=configs/smoke.yaml", "--method=xqc", "--task=hopper", f"--out={tmp_path}"]
    assert train.main(arguments) == 0
    run_directory = tmp_path / "xqc/hopper/seed1"
    agent = load_policy(run_directory).agent
    assert agent.actor.network.norms[0].running_mean.abs().max() > 0.1
    states = torch.randn(5, 11)
    actions = agent.act(states, torch.Generator(), explore=False)
    torch.testing.assert_close(agent.act(states[:1], torch.Generator(), explore=False), actions[:1])

    assert evaluate.main([str(run_directory)]) == 0
    score = float(re.search(r"Scored (\S+)", capsys.readouterr().out)[1])
    assert score == pytest.approx(read_result(run_directory)["score"], abs=0.06)  # it is printed rounded
