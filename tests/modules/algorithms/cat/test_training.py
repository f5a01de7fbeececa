"""The schedule, step accounting, resume and graph capture of CAT and GAIL."""

from copy import deepcopy

import pytest
import torch
from lightning import Callback

from callbacks import Checkpoints, Evaluation
from datamodules import ReplayDataModule
from datamodules.imitation import CorrectionDataModule, ImitationDataModule, correction
from datamodules.runtime.errors import UserError
from modules import CAT, GAIL
from tests.helpers.graph_cases import MetricsRecorder
from tests.helpers.imitation import DATASET_ID, UnstableEnv, UnstableTask, write_dataset
from tests.helpers.toys import fit_agent

pytestmark = pytest.mark.usefixtures("dataset_path")

SIZES = {"rollout_steps": 40, "policy_updates": 2, "hidden_dim": 8, "batch_size": 20, "value_epochs": 1}


class RolloutRecorder(Callback):
    """Records the source and the expert's pairs of each rollout, and the weights that follow it."""

    def __init__(self):
        self.sources, self.expert_pairs, self.weights = [], [], []

    def on_train_batch_end(self, trainer, agent, *_):
        if trainer.datamodule.rollout:
            self.sources.append(trainer.datamodule.source[0])
            self.expert_pairs.append(trainer.datamodule.get_expert_pairs())
            self.weights.append(deepcopy(agent.corrector.state_dict()))


def make_run(agent_class, steps, dataset_id=DATASET_ID, **options):
    """Return an agent and its data. The corrector starts as the expert, so that its episodes can succeed."""
    data_options = {"demonstrations": dataset_id, "env_count": 2}
    options = SIZES | {"compile": False, "initial_std": 0.2} | options
    if agent_class is GAIL:
        data = ImitationDataModule(UnstableTask(), steps, **data_options)
        return GAIL(data.spec, **options), data
    data = CorrectionDataModule(UnstableTask(), steps, evaluation_sequences=3, **data_options)
    agent = CAT(data.spec, correction_iterations=2, **options)
    with torch.no_grad():
        first, _, second, _, output = agent.corrector.policy.mean
        first.weight[0], second.weight[0], output.weight[0, 0] = torch.eye(2)[1] / 10, torch.eye(8)[0], -5
    return agent, data


def train_in_parts(agent_class, budgets, directory, **trainer_options):
    """Resume the run once per later budget, and return everything that it computed."""
    recorder, checkpoint_path = MetricsRecorder(), None
    for index, steps in enumerate(budgets):
        torch.manual_seed(index)
        (agent, data), evaluation = make_run(agent_class, steps), Evaluation(2, every=None)
        options = trainer_options | {"default_root_dir": directory, "enable_checkpointing": True}
        callbacks = recorder, evaluation, Checkpoints(keep=True)
        trainer = fit_agent(agent, data, *callbacks, ckpt_path=checkpoint_path, **options)
        checkpoint_path = directory / "checkpoint.ckpt"
    prefixes = "eval/", "success/", "diversity/", "replayed_steps"
    final_metrics = {
        key: value for key, value in trainer.callback_metrics.items() if key.startswith(prefixes)
    }
    return agent.state_dict(), recorder.metrics, final_metrics, agent.updates, data.get_expert_pairs()


def test_stages_follow_the_schedule_and_every_step_is_counted():
    (agent, data), recorder = make_run(CAT, 440), RolloutRecorder()
    UnstableEnv.total_step_count = 0
    fit_agent(agent, data, recorder)
    # The first generation needs two rollouts, of 20 steps per environment, to complete an episode.
    assert "".join(recorder.sources) == "cccggttgttg" and agent.updates == 7
    assert UnstableEnv.total_step_count == 440 + data.sequences.replayed_step_count > 440

    initial, _, frozen, *_, final = recorder.weights
    assert not torch.equal(initial["policy.log_std"], frozen["policy.log_std"])
    torch.testing.assert_close(final, frozen, rtol=0, atol=0)
    assert [len(recorder.expert_pairs[index]) for index in (0, 5, 8)] == [90, 60, 120]
    step_counts = {
        name: next(iter(optimizer.state.values()))["step"]
        for name, optimizer in agent.optimizers_by_name.items()
    }
    assert step_counts == {
        "corrector.discriminator": 2,
        "corrector.value": 4,
        "imitator.discriminator": 2,
        "imitator.value": 6,
    }


def test_corrector_that_never_succeeds_stops_the_run(monkeypatch):
    monkeypatch.setattr(correction, "MAX_CONSECUTIVE_FAILURES", 10)
    agent, data = make_run(CAT, 1000, initial_std=100.0)
    with pytest.raises(UserError, match="failed on 10 consecutive sequences"):
        fit_agent(agent, data)
    assert len(data.generated_pairs) == 0


# CAT stops inside a correction rollout, between the stages, inside a generation and inside a task rollout.
@pytest.mark.parametrize(("agent_class", "budgets"), [(CAT, [54, 120, 174, 250, 400]), (GAIL, [54, 160])])
def test_resume_is_exact(agent_class, budgets, tmp_path):
    expected = train_in_parts(agent_class, budgets[-1:], tmp_path / "continuous")
    actual = train_in_parts(agent_class, budgets, tmp_path / "resumed")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_resume_is_exact_in_float64(tmp_path):
    expected = train_in_parts(CAT, [280], tmp_path / "continuous", precision="64-true")
    actual = train_in_parts(CAT, [94, 280], tmp_path / "resumed", precision="64-true")
    assert actual[0]["imitator.policy.log_std"].dtype == torch.float64
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_checkpoint_rejects_other_demonstrations(tmp_path):
    train_in_parts(GAIL, [20], tmp_path)
    write_dataset("other-v0", seeds=(0, 1, 5))
    with pytest.raises(UserError, match="other episodes than those in other-v0"):
        fit_agent(*make_run(GAIL, 40, "other-v0"), ckpt_path=tmp_path / "checkpoint.ckpt")


@pytest.mark.slow
def test_emulated_graphs_reproduce_eager_training():
    agents = []
    for cuda_graph in False, "emulate":
        torch.manual_seed(0)
        agent, data = make_run(CAT, 720, cuda_graph=cuda_graph)
        fit_agent(agent, data)
        agents.append(agent)
    assert agent.describe_acceleration()["fallback_reasons"] == [] and agent.executor.replay_count > 360
    torch.testing.assert_close(*(each.state_dict() for each in agents), rtol=0, atol=0)


def test_unsuitable_data_is_rejected():
    agent, data = make_run(GAIL, 40, rollout_steps=41)
    with pytest.raises(UserError, match=r"must be a multiple of data\.env_count=2"):
        agent.validate_datamodule(data)
    with pytest.raises(UserError, match=r"requires datamodules\.imitation\.ImitationDataModule"):
        agent.validate_datamodule(ReplayDataModule(UnstableTask(), 40))
    with pytest.raises(UserError, match=r"Set trainer\.devices to 1"):
        agent.validate_datamodule(data, world_size=2)
