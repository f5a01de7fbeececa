"""The DeepMind Control protocol, on the real simulator."""

import subprocess
import sys
from dataclasses import dataclass, field

import numpy as np
import pytest

from datamodules import DMCTask, ReplayDataModule
from tests.helpers.toys import fit_agent, make_small_playvirtual


@dataclass(frozen=True)
class RewardRecordingTask(DMCTask):
    rewards: list = field(default_factory=list)

    def make_env(self, training):
        env = super().make_env(training)
        simulator = env.unwrapped.simulator
        step = simulator.step

        def record_step(action):
            time_step = step(action)
            self.rewards.append(time_step.reward)
            return time_step

        simulator.step = record_step
        return env


@pytest.mark.parametrize("action_repeat", [2, 4, 8])
def test_simulator_step_count_equals_the_budget(action_repeat):
    task = RewardRecordingTask("cartpole-swingup", action_repeat, image_size=20, shadows=False)
    data = ReplayDataModule(task, steps=1040, warmup=1000)
    agent = make_small_playvirtual(data.spec)
    fit_agent(agent, data)
    assert len(task.rewards) == 1040
    assert agent.updates == 40 // action_repeat
    replay_buffer = data.replay_buffer
    assert replay_buffer.rewards[replay_buffer.has_transition].tolist() == pytest.approx(
        np.reshape(task.rewards, (-1, action_repeat)).sum(1)
    )
    assert replay_buffer.reset.nonzero().tolist() == [[1000 // action_repeat - 1]]
    assert not replay_buffer.terminal.any()


def test_dmc_frames_are_camera_0_stacked_oldest_first():
    with DMCTask("walker-walk").make_env(training=True) as env:
        first_observation, _ = env.reset(seed=0)
        second_observation, *_ = env.step(np.ones(6, np.float32))
        frame = env.unwrapped.simulator.physics.render(100, 100, camera_id=0)
    assert (first_observation.shape, first_observation.dtype) == ((9, 100, 100), np.uint8)
    assert (first_observation == np.tile(first_observation[:3], (3, 1, 1))).all()
    assert (second_observation == np.concatenate([first_observation[3:], frame.transpose(2, 0, 1)])).all()
    assert (second_observation[6:] != first_observation[6:]).any()


@pytest.mark.parametrize(("camera", "expected_camera"), [(None, 2), (0, 0)])
def test_quadruped_renders_from_camera_2_by_default(camera, expected_camera):
    with DMCTask("quadruped-run", image_size=24, camera=camera, shadows=False).make_env(training=True) as env:
        observation, _ = env.reset(seed=0)
        frames = [env.unwrapped.simulator.physics.render(24, 24, index) for index in range(3)]
    matches = [index for index in range(3) if (frames[index].transpose(2, 0, 1) == observation[:3]).all()]
    assert matches == [expected_camera]


@pytest.mark.parametrize(("task", "exit_code"), [("finger-spin", 2), ("pendulum", 0)])
def test_only_dmc_tasks_require_dm_control(task, exit_code, tmp_path):
    program = "import sys; sys.modules['dm_control'] = None; from benchmarks.console import main; main()"
    options = "--method=sac", f"--task={task}", "--steps=20", "--data.warmup=10", "--logging.wandb=false"
    command = [sys.executable, "-c", program, "train", *options, "--evaluation.episodes=1", "--out", tmp_path]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == exit_code
    assert process.stderr.endswith("pip install --no-deps dm_control\n") if exit_code else not process.stderr


def test_task_names_match_dm_control():
    DMCTask("cartpole-swingup").get_spec()  # imports dm_control with a working OpenGL backend
    from dm_control import suite

    assert DMCTask.list_names() == [f"{domain}-{task}" for domain, task in suite.ALL_TASKS if domain != "lqr"]
