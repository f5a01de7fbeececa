"""The environment settings and errors that a run records in its config and metrics."""

import csv

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.config.presets import apply_presets
from benchmarks.config.protocols import get_benchmark_protocol
from callbacks import Evaluation, Metrics, MetricsFile
from datamodules import DMCTask, ReplayDataModule
from datamodules.envs.dmc import DMCEnv
from tests.helpers.toys import fit_agent, make_small_playvirtual


@pytest.mark.parametrize(("task", "camera"), [("quadruped-walk", 2), ("walker-walk", 0)])
def test_config_and_protocol_have_the_default_camera(task, camera):
    assert apply_presets({"task": task})["env"]["camera"] == camera
    assert apply_presets({"task": task, "env": {"camera": 1}})["env"]["camera"] == 1
    assert get_benchmark_protocol("dmc", task)["env.camera"] == [camera]


def test_physics_errors_are_dropped_from_the_replay_and_counted_across_a_resume(monkeypatch, tmp_path):
    def step_with_divergence(env, action, step=DMCEnv.step):
        if env.simulator.physics.time() > 0.39:  # the fifth agent step
            env.simulator.physics.data.qvel[:] = 9e9
        return step(env, action)

    def save_if_finished(trainer, *_):
        if trainer.datamodule.is_finished:
            trainer.save_checkpoint(checkpoint)

    monkeypatch.setattr(DMCEnv, "step", step_with_divergence)
    task, checkpoint = DMCTask("walker-run", image_size=20, shadows=False), tmp_path / "run.ckpt"
    for agent_steps, ckpt_path in (12, None), (23, checkpoint):
        data = ReplayDataModule(task, steps=4 * agent_steps, warmup=32)
        agent, logger = make_small_playvirtual(data.spec), MetricsFile(tmp_path / "metrics.csv")
        callbacks = Evaluation(3, None), Metrics(), LambdaCallback(on_train_batch_end=save_if_finished)
        fit_agent(agent, data, *callbacks, logger=logger, ckpt_path=ckpt_path)

    expected_has_transition = [True, True, True, True, False] * 4 + [True, True, True, False]
    assert data.replay_buffer.has_transition.tolist() == expected_has_transition
    assert data.replay_buffer.reset.nonzero().flatten().tolist() == [3, 8, 13, 18]
    with logger.path.open() as file:
        counts = [(row["train/physics_errors"], row["eval/physics_errors"]) for row in csv.DictReader(file)]
    assert counts == [("2", "3"), ("4", "3")]
