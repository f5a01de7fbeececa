"""Training phases and recurrent acting, under a Trainer."""

from itertools import count

import numpy as np
import pytest
import torch
from lightning import Trainer
from torch import nn

from callbacks import Checkpoints, Evaluation, Metrics, Progress
from datamodules import ReplayDataModule, TrainingPhase
from datamodules.envs.episode import PolicyState
from datamodules.phases import PhaseIteration, PhaseSchedule
from datamodules.replay.samplers import Sampler
from modules import PhasedAgent
from modules.core.recurrence import act_recurrently
from modules.core.workloads import StepBudget
from tests.helpers.toys import ToyTask


class RandomWalkAgent(PhasedAgent):
    """Adds noise to its weight in each iteration, and acts on the weight and its earlier actions."""

    policy_module_names = ("network",)
    is_recurrent = True

    def __init__(self, spec, sequence_length=1, **kwargs):
        super().__init__(spec, **kwargs)
        self.network = nn.Embedding(1, spec.actions, _weight=torch.zeros(1, spec.actions))
        self.sequence_length, self.iterations = sequence_length, []

    def iterate_training_phases(self, warmup):
        for env_steps in count(warmup, 10):
            yield TrainingPhase("model", env_steps, 3)
            yield TrainingPhase("policy", env_steps, 2)

    def run_phase_iteration(self, step):
        self.iterations.append((step.env_step, step.phase.name, step.phase.index))
        noise = torch.randn(self.spec.actions, generator=step.make_generator("update"))
        self.network.weight.data += 0.1 * noise + 0.01 * step.replay_buffer.actions.sum()
        self.updates += 1
        return {"noise": noise[0]}

    def act(self, observations, rng, explore, policy_states=()):
        initial_state = {"action_sum": torch.zeros(self.spec.actions)}
        return act_recurrently(self, self.act_step, initial_state, observations, rng, explore, policy_states)

    def act_step(self, observations, previous_actions, is_first, state, rng, explore):
        action_sum = state["action_sum"] + previous_actions
        return (self.network.weight + action_sum + is_first[:, None]).sin(), {"action_sum": action_sum}

    def make_sampler(self, replay_buffer):
        return Sampler(replay_buffer, self.sequence_length)

    def build_optimizers(self):
        return {"network": torch.optim.SGD(self.parameters(), 0)}


def fit_agent(directory, *callbacks, steps=24, warmup=4, ckpt_path=None, sequence_length=1, **arguments):
    data = ReplayDataModule(ToyTask("steer"), steps, warmup=warmup)
    agent, evaluation = RandomWalkAgent(data.spec, sequence_length), Evaluation(episodes=2, every=14)
    trainer = Trainer(
        callbacks=[evaluation, Metrics(2), *callbacks, Checkpoints(keep=True)],
        default_root_dir=directory,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **arguments,
    )
    trainer.fit(agent, datamodule=data, ckpt_path=ckpt_path)
    return agent, evaluation.history


def test_schedule_maps_positions_to_iterations():
    phases = [TrainingPhase("a", 5, 2), TrainingPhase("empty", 5, 0), TrainingPhase("b", 9, 3)]
    schedule = PhaseSchedule([*phases, TrainingPhase("a", 10, 7)], steps=9)
    assert schedule.get_due_iteration(0, 4) is None
    assert schedule.get_due_iteration(1, 5) == PhaseIteration("a", 1, 2)
    assert schedule.get_due_iteration(2, 8) is None
    assert schedule.get_due_iteration(2, 9) == PhaseIteration("b", 0, 3)
    assert schedule.get_due_iteration(5, 99) is None
    assert schedule.count_iterations(1) == {"a": 1, "b": 3}
    assert schedule.count_iterations(3) == {"b": 2}
    with pytest.raises(ValueError, match="ascending"):
        PhaseSchedule(phases[::-1], steps=9)


def test_phases_run_between_steps_and_before_evaluation(tmp_path):
    agent, history = fit_agent(tmp_path)
    iterations = [("model", 0), ("model", 1), ("model", 2), ("policy", 0), ("policy", 1)]
    assert agent.iterations == [(step, *iteration) for step in (4, 14, 24) for iteration in iterations]
    assert agent.trainer.global_step == 15
    assert agent.count_phase_iterations("policy", StepBudget(4, 20, 0)) == 6
    assert [entry["env_steps"] for entry in history] == [0, 14, 24]
    # A run that ends at step 14 evaluates after its last iteration.
    assert fit_agent(tmp_path, steps=14)[1] == history[:2]


@pytest.mark.parametrize("max_steps", [7, 10, 13])
def test_resume_inside_a_phase_is_exact(tmp_path, max_steps):
    expected_agent, expected_history = fit_agent(tmp_path / "whole")
    fit_agent(tmp_path, max_steps=max_steps)
    agent, history = fit_agent(tmp_path, ckpt_path=tmp_path / "checkpoint.ckpt")
    assert agent.iterations == expected_agent.iterations[max_steps:]
    assert torch.equal(agent.network.weight, expected_agent.network.weight)
    assert history == expected_history


def test_phase_waits_for_a_sequence_to_sample(tmp_path):
    agent, _ = fit_agent(tmp_path, steps=8, warmup=0, sequence_length=3)
    assert [env_steps for env_steps, *_ in agent.iterations] == [3] * 5


def test_progress_names_the_phase(tmp_path, monkeypatch):
    monkeypatch.setattr("callbacks.progress.REPORT_INTERVAL_SECONDS", 0)
    statuses = []
    fit_agent(tmp_path, Progress(on_status=statuses.append))
    assert "4/24 steps  model 2/3" in str(statuses[6])
    assert statuses[6].remaining_seconds is None and statuses[-2].remaining_seconds > 0


def test_recurrent_states_are_separate_and_use_the_executed_action():
    agent = RandomWalkAgent(ToyTask("steer").get_spec())
    observations, rng = torch.zeros(3, *agent.spec.observation_shape), torch.Generator()
    states = [PolicyState() for _ in observations]
    first_actions = agent.act(observations[:2], rng, False, states[:2])
    states[1].previous_action = states[2].previous_action = np.full(agent.spec.actions, 0.25, np.float32)
    actions = agent.act(observations, rng, False, states)
    assert torch.equal(actions[0], first_actions[0].sin())
    assert torch.equal(actions[1], torch.full_like(actions[1], 0.25).sin())
    assert torch.equal(actions[2], first_actions[0])  # it has no state yet, as after a random warm-up
