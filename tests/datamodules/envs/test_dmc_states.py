"""DeepMind Control with state observations, on the real simulator."""

import os
import subprocess
import sys

import numpy as np
import pytest

from datamodules import DMCTask
from datamodules.envs.episode import Episode


def run_random_steps(episode, step_count):
    rng = np.random.default_rng(0)
    for _ in range(step_count):
        episode.step(rng.uniform(-1, 1, episode.env.action_space.shape).astype(np.float32))
    return episode


def test_states_and_rewards_match_dm_control():
    task = DMCTask("cheetah-run", action_repeat=2, pixels=False)
    episode = Episode(task.make_env(training=True), seed=3)
    reference = task.make_env(training=True)
    reference.reset(seed=3)
    run_random_steps(episode, 20)
    time_steps = [reference.simulator.step(action) for action in episode.actions for _ in range(2)]
    expected = [[*step.observation["position"], *step.observation["velocity"]] for step in time_steps[1::2]]
    assert np.array_equal(episode.states[1:], np.array(expected, np.float32))
    assert episode.episode_return == pytest.approx(sum(step.reward for step in time_steps))
    spec = task.get_spec()
    assert (spec.observation_shape, spec.frame_stack, spec.time_limit) == ((17,), 1, 500)


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("walker-walk", "reacher-easy") else pytest.param(name, marks=pytest.mark.slow)
        for name in DMCTask.list_names()
    ],
)
def test_episode_has_the_spec_shape_and_replays_exactly(name):
    task = DMCTask(name, action_repeat=2, pixels=False)
    with task.make_env(training=True) as env:
        episode = run_random_steps(Episode(env, seed=1), 10)
        assert episode.observation.shape == task.get_spec().observation_shape
        run_random_steps(Episode(env, seed=2), 3)
        replayed = Episode.replay_from_state(env, episode.state_dict())
    assert np.array_equal(replayed.states, episode.states)


def test_physics_error_truncates_the_episode():
    env = DMCTask("cartpole-swingup", pixels=False).make_env(training=True)
    episode = run_random_steps(Episode(env, seed=0), 2)
    env.simulator.physics.data.qvel[:] = 1e20
    run_random_steps(episode, 1)
    assert episode.done and episode.physics_error
    assert np.array_equal(episode.states[-1], episode.states[-2])
    assert not run_random_steps(Episode(env, seed=1), 2).done


@pytest.mark.slow
def test_only_video_requires_a_renderer():
    program = """
from datamodules import DMCTask
task = DMCTask("quadruped-escape", pixels=False)
task.check_system_requirements()
print(task.make_env(training=True).reset(seed=0)[0].shape)
task.make_render_env()
"""
    environment = os.environ | {"MUJOCO_GL": "off"}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.stdout == "(101,)\n"
    assert "no working OpenGL backend" in result.stderr
