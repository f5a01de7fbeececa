"""Agents under Lightning's own Trainer arguments, callbacks, loggers and checkpoints."""

import csv
import json
import warnings
from datetime import timedelta
from itertools import pairwise

import gymnasium as gym
import numpy as np
import pytest
import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from lightning.pytorch.profilers import SimpleProfiler
from torch.utils.data import DataLoader

from callbacks import Checkpoints, CycleWarmup, Evaluation, Metrics, MetricsFile
from datamodules import GymTask, ReplayDataModule
from datamodules.runtime.errors import UserError
from modules import StateSAC
from tests.helpers.toys import (
    SPECS,
    StateReachEnv,
    ToyTask,
    make_small_pixel_agent,
    make_small_playvirtual,
    make_small_state_agent,
)

WARMUP, STEPS = 40, 52


@pytest.fixture(params=["pixels", "states"])
def make_run(request, tmp_path, monkeypatch):
    """Return a function that builds a seeded agent and its DataModule: PlayVirtual or MBPO."""
    monkeypatch.chdir(tmp_path)

    def build_run(steps=STEPS):
        torch.manual_seed(0)
        data = ReplayDataModule(
            ToyTask("reach" if request.param == "pixels" else "steer"), steps, warmup=WARMUP
        )
        if data.spec.pixels:
            return make_small_playvirtual(data.spec, batch_size=8), data
        return make_small_state_agent("mbpo", data.spec, updates_per_step=2), data

    return build_run


def fit_run(agent, data, *callbacks, ckpt_path=None, **arguments):
    defaults = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    defaults["enable_checkpointing"] = any(
        isinstance(item, ModelCheckpoint | Checkpoints) for item in callbacks
    )
    trainer = Trainer(callbacks=list(callbacks), **defaults | arguments)
    trainer.fit(agent, datamodule=data, ckpt_path=ckpt_path)
    return trainer


def assert_same_parameters(actual, expected):
    torch.testing.assert_close(
        dict(actual.named_parameters()), dict(expected.named_parameters()), rtol=0, atol=0
    )


def read_csv_rows(path):
    with path.open() as file:
        return list(csv.DictReader(file))


def test_bare_trainer_runs_one_epoch_and_writes_a_loadable_checkpoint(make_run, tmp_path):
    agent, data = make_run()
    trainer = Trainer()
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", UserWarning)
        warnings.filterwarnings("ignore", "The `srun` command")  # on a machine with Slurm
        trainer.fit(agent, datamodule=data)
    assert [str(item.message) for item in caught_warnings if issubclass(item.category, UserWarning)] == []
    assert (trainer.current_epoch, trainer.global_step, data.env_steps) == (1, STEPS - WARMUP, STEPS)
    assert trainer.callback_metrics["loss/critic"] > 0
    [path] = tmp_path.glob("lightning_logs/*/checkpoints/epoch=0-step=12.ckpt")
    loaded = type(agent).load_from_checkpoint(path, weights_only=True)
    assert_same_parameters(loaded, agent)
    assert (loaded.hparams, loaded.spec, loaded.updates) == (agent.hparams, agent.spec, agent.updates)
    assert json.loads(json.dumps(agent.hparams)) == agent.hparams
    observations = data.replay_buffer.gather_observations(torch.arange(3))
    assert loaded(observations).equal(agent.act(observations, torch.Generator(), explore=False))


def test_max_steps_counts_learning_steps_and_its_checkpoint_resumes_exactly(make_run, tmp_path):
    expected, data = make_run()
    fit_run(expected, data, max_epochs=3)
    agent, data = make_run()
    evaluation = Evaluation(episodes=1, every=None)
    trainer = fit_run(agent, data, evaluation, Checkpoints(), max_steps=5)
    assert (trainer.global_step, [record["env_steps"] for record in evaluation.history]) == (5, [WARMUP + 5])
    trainer.save_checkpoint("after_fit.ckpt")
    for path in "checkpoint.ckpt", "after_fit.ckpt":
        agent, data = make_run()
        assert fit_run(agent, data, ckpt_path=path).global_step == STEPS - WARMUP
        assert_same_parameters(agent, expected)


def test_fast_dev_run_updates_and_evaluates_without_writing_files(make_run, tmp_path):
    agent, data = make_run(steps=100_000)
    data.warmup, evaluation = 50_000, Evaluation()
    trainer = fit_run(agent, data, evaluation, Checkpoints(), fast_dev_run=2, logger=True)
    assert (trainer.global_step, agent.updates) == (2, 2 * agent.updates_per_step)
    assert [len(record["returns"]) for record in evaluation.history] == [1]
    assert list(tmp_path.iterdir()) == []


def test_model_checkpoint_saves_by_step_by_time_and_by_score(make_run, tmp_path):
    evaluation = Evaluation(episodes=2, every=4)
    by_score = ModelCheckpoint("score", monitor="eval/return", mode="max", save_weights_only=True)
    by_step = ModelCheckpoint("step", "{step}", every_n_train_steps=5, save_top_k=-1)
    by_time = ModelCheckpoint("time", "{step}", train_time_interval=timedelta(microseconds=1))
    agent, data = make_run()
    trainer = fit_run(agent, data, by_score, by_step, by_time, evaluation)
    assert {path.name for path in (tmp_path / "step").iterdir()} == {"step=5.ckpt", "step=10.ckpt"}
    assert {path.name for path in (tmp_path / "time").iterdir()} == {"step=12.ckpt"}
    scores = [np.mean(record["returns"]) for record in evaluation.history if record["env_steps"] > WARMUP]
    assert by_score.best_model_score == pytest.approx(max(scores))
    assert "ReplayDataModule" not in torch.load(by_score.best_model_path, weights_only=True)
    assert type(agent).load_from_checkpoint(by_score.best_model_path).updates > 0

    resumed, data = make_run()
    fit_run(resumed, data, ckpt_path="step/step=5.ckpt")
    assert_same_parameters(resumed, agent)
    assert trainer.test(ckpt_path="best", datamodule=data, verbose=False)[0]["test/return"] > 0


def test_early_stopping_checks_each_evaluation_after_the_warmup(make_run, tmp_path):
    agent, data = make_run(steps=1000)
    early_stopping = EarlyStopping("eval/return", mode="max", min_delta=100, patience=2)
    fit_run(agent, data, early_stopping, Evaluation(episodes=1, every=4), Checkpoints())
    assert data.env_steps == WARMUP + 3 * 4
    assert (
        torch.load("checkpoint.ckpt", weights_only=True)["callbacks"][early_stopping.state_key]["wait_count"]
        == 2
    )


def test_validate_repeats_the_final_evaluation_and_test_uses_other_episodes(make_run):
    agent, data = make_run()
    evaluation = Evaluation(episodes=3, every=None)
    trainer = fit_run(agent, data, evaluation)
    [validation], [test] = (
        run(agent, datamodule=data, verbose=False) for run in (trainer.validate, trainer.test)
    )
    assert validation["eval/return"] == pytest.approx(evaluation.score)
    assert 0 < test["test/return"] != validation["eval/return"]
    observations = data.replay_buffer.gather_observations(torch.arange(4))
    [actions] = Trainer(logger=False, enable_progress_bar=False).predict(agent, DataLoader(observations, 4))
    assert actions.equal(agent(observations))


def test_lightning_loggers_and_profiler_use_environment_steps(make_run, tmp_path):
    agent, data = make_run()
    loggers = [CSVLogger("csv"), TensorBoardLogger("tensorboard"), MetricsFile("metrics.csv")]
    profiler = SimpleProfiler("profile", "times")
    callbacks = Evaluation(episodes=1, every=26), Metrics(26), LearningRateMonitor("step")
    fit_run(agent, data, *callbacks, logger=loggers, profiler=profiler, log_every_n_steps=45)
    rows = read_csv_rows(tmp_path / "csv/lightning_logs/version_0/metrics.csv")
    assert [int(row["step"]) for row in rows if row["eval/return"]] == [0, 26, 52]
    assert [int(row["step"]) for row in rows if row["loss/critic"]] == [52]
    assert [int(row["env_steps"]) for row in read_csv_rows(tmp_path / "metrics.csv")] == [0, 26, 45, 52]
    events = b"".join(path.read_bytes() for path in tmp_path.glob("tensorboard/*/*/events.*"))
    assert b"eval/return" in events and b"loss/critic" in events
    assert "batch_size" in (tmp_path / "tensorboard/lightning_logs/version_0/hparams.yaml").read_text()
    assert "training_step" in (tmp_path / "profile/fit-times.txt").read_text()


def test_max_time_stops_with_a_checkpoint(make_run, tmp_path):
    agent, data = make_run(steps=100_000)
    fit_run(agent, data, Checkpoints(), max_time=timedelta(microseconds=1))
    assert (
        torch.load("checkpoint.ckpt", weights_only=True)["ReplayDataModule"]["env_steps"]
        == data.env_steps
        == 1
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"precision": "bf16-mixed"}, "model.bfloat16"),
        ({"val_check_interval": 5}, "evaluation.every"),
        ({"val_check_interval": "00:00:01:00"}, "evaluation.every"),
        ({"accumulate_grad_batches": 2}, "model.batch_size"),
        ({"gradient_clip_val": 1.0}, "clips its own gradients"),
        ({"callbacks": [EarlyStopping("eval/return")]}, r"add callbacks\.Evaluation"),
    ],
)
def test_inapplicable_trainer_argument_is_refused_with_its_equivalent(arguments, message):
    data = ReplayDataModule(ToyTask("steer"), STEPS)
    with pytest.raises(UserError, match=message):
        Trainer(logger=False, **arguments).fit(make_small_state_agent("sac", data.spec), datamodule=data)


def test_playvirtual_follows_the_papers_warmup_without_a_callback():
    data = ReplayDataModule(ToyTask("reach"), 30, warmup=29)
    agent = make_small_playvirtual(data.spec)
    assert fit_run(agent, data).callback_metrics["lambda/cycle"] == pytest.approx(
        CycleWarmup().compute_weight(29)
    )


def test_act_runs_in_eval_mode_and_gets_the_previous_action():
    calls = []

    class RecordingAgent(StateSAC):
        def act(self, observations, rng, explore, policy_states=()):
            actions = super().act(observations, rng, explore)
            assert not (torch.is_grad_enabled() or any(module.training for module in self.modules()))
            if self is agent:  # not the copy on which the contract is checked
                [state] = policy_states
                calls.append((explore, state.is_episode_start, state.previous_action, actions[0].numpy()))
            return actions

    class ModeCheck(Callback):
        def on_train_batch_end(self, trainer, agent, *_):
            assert agent.critic.training and not agent.target_critic.training

    data = ReplayDataModule(ToyTask("steer"), 26, warmup=3)
    agent = RecordingAgent(data.spec, hidden_dim=8)
    agent.target_critic.eval()
    fit_run(agent, data, Evaluation(episodes=1, every=None), ModeCheck())
    # Episodes have 12 steps. The first call follows three random actions, and the last 12 are the evaluation.
    assert [index for index, call in enumerate(calls) if call[1]] == [9, 21, 23]
    assert np.array_equal(calls[0][2], data.replay_buffer.actions[2])
    for (_, _, _, action), (_, is_start, previous_action, _) in pairwise(calls):
        assert previous_action is None if is_start else np.array_equal(previous_action, action)


def test_is_success_is_logged_for_training_and_evaluation():
    class SuccessEnv(StateReachEnv):
        observation_space, action_space = gym.spaces.Box(-1, 1, (2,)), gym.spaces.Box(-1, 1, (2,))

        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"is_success": np.float32(self.steps == self.STEPS)}

    gym.register("Success-v0", SuccessEnv)
    data = ReplayDataModule(GymTask("Success-v0"), 26, warmup=24)
    metrics = fit_run(StateSAC(data.spec, hidden_dim=8), data, Evaluation(2, None)).callback_metrics
    assert (metrics["train/success"], metrics["eval/success"]) == (1, 1)


def test_rainbow_forward_is_greedy():
    agent = make_small_pixel_agent("drq", SPECS["atari"], evaluation_epsilon=1.0)
    observations = torch.randint(256, (30, 1, 20, 20), dtype=torch.uint8)
    assert agent(observations).equal(agent.compute_q_values(observations, None).argmax(1))
