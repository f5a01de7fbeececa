"""BMPO's and MBPO's tasks on the real simulators."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from datamodules import MuJoCoTask


def generate_random_steps(env, step_count, seed=0):
    observation, rng = env.reset(seed=seed)[0], np.random.default_rng(seed)
    for _ in range(step_count):
        action = rng.uniform(-1, 1, env.action_space.shape).astype(np.float32)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        yield observation, action, reward, next_observation, terminated
        observation = env.reset()[0] if terminated or truncated else next_observation


@pytest.mark.parametrize("name", MuJoCoTask.list_names())
def test_termination_rule_matches_the_simulator(name):
    task = MuJoCoTask(name)
    *_, states, terminated = zip(*generate_random_steps(task.make_env(training=True), 1500), strict=True)
    states = torch.from_numpy(np.stack(states))
    assert states.shape[1:] == task.get_spec().observation_shape and states.dtype == torch.float32
    assert task.get_spec().is_terminal(states).tolist() == list(terminated)
    assert any(terminated) == (name in ("hopper", "walker2d", "ant", "humanoid", "inverted-pendulum"))


@pytest.mark.parametrize(("name", "velocity_index"), [("hopper-nt", 5), ("walker2d-nt", 8)])
def test_nt_reward_uses_the_state_before_the_step(name, velocity_index):
    for state, action, reward, _, _ in generate_random_steps(MuJoCoTask(name).make_env(training=True), 200):
        expected = state[velocity_index] + 1 - 0.1 * action @ action - 3 * (state[0] - 1.3) ** 2
        assert reward == pytest.approx(expected, abs=1e-5)


def test_pendulum_action_scale():
    env, reference_env = MuJoCoTask("pendulum").make_env(training=True), gym.make("Pendulum-v1")
    reference_env.reset(seed=0)
    for _, action, reward, _, _ in generate_random_steps(env, 20):
        assert reward == pytest.approx(reference_env.step(2 * action)[1], rel=1e-4)


def test_walker2d_foot_friction():
    model = MuJoCoTask("walker2d").make_env(training=True).unwrapped.model
    assert model.geom("foot_geom").friction[0] == 0.9
