"""The termination rules, against the real simulators' ``terminated``."""

import pickle
from math import inf, nan

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec as GymnasiumSpec
from gymnasium.envs.registration import WrapperSpec

from datamodules import GymTask, MuJoCoTask
from datamodules.envs.mujoco import is_ant_terminal
from datamodules.runtime.errors import UserError

pytestmark = pytest.mark.filterwarnings("ignore:.*is out of date")

ROBOTS = ["Hopper", "Walker2d", "Ant", "Humanoid", "InvertedPendulum", "InvertedDoublePendulum"]
WITH_POSITIONS = {"exclude_current_positions_from_observation": False}

TASKS = [
    *(MuJoCoTask(name) for name in ("hopper", "walker2d", "ant", "humanoid", "inverted-pendulum")),
    *(GymTask(f"{robot}-v{version}") for robot in ROBOTS for version in (4, 5)),
    *(GymTask(f"{robot}-v5", WITH_POSITIONS) for robot in ROBOTS[:4]),
    *(GymTask(f"{robot}-v5", {"healthy_z_range": [0.9, 1.3]}) for robot in ROBOTS[:4]),
    GymTask("Hopper-v5", {"healthy_state_range": [-2, 3], "healthy_angle_range": [-inf, 0.1]}),
    GymTask("Walker2d-v4", WITH_POSITIONS | {"healthy_angle_range": [-0.1, 0.3]}),
]
EDGE_VALUES = [-1.0, -0.2, -0.1, 0.1, 0.2, 0.3, 0.7, 0.8, 0.9, 1.0, 1.3, 2.0]
"""Every bound of a height or an angle in ``TASKS``."""


def describe_task(task):
    return "-".join([task.name, *(getattr(task, "options", None) or {})])


def compute_terminations(task, states):
    """Put the simulator in each of ``states``, and return its ``terminated`` and the rule's result."""
    with task.make_env(training=True) as env:
        simulator = env.unwrapped
        simulator.do_simulation = lambda *_: None  # `step` then tests the state that was set
        observations, terminated = [], []
        for position, velocity in states(simulator):
            simulator.set_state(position, velocity)
            observation, _, is_terminated, *_ = simulator.step(np.zeros(simulator.action_space.shape))
            observations.append(observation)
            terminated.append(bool(is_terminated))
    return terminated, task.get_spec().is_terminal(torch.from_numpy(np.stack(observations))).tolist()


def generate_random_states(simulator):
    rng = np.random.default_rng(0)
    for scale in np.repeat([0.05, 0.3, 1.0], 70):
        position_noise, velocity_noise = (
            rng.normal(size=size) for size in (simulator.model.nq, simulator.model.nv)
        )
        yield simulator.init_qpos + scale * position_noise, 5 * scale * velocity_noise


def generate_edge_states(simulator):
    """Yield states whose height or angle is at a bound, or at an adjacent float."""
    for index in range(1, min(3, simulator.model.nq)):
        for edge in EDGE_VALUES:
            for value in np.nextafter(edge, -inf), edge, np.nextafter(edge, inf):
                position = simulator.init_qpos.copy()
                position[index] = value
                yield position, simulator.init_qvel


@pytest.mark.parametrize("task", TASKS, ids=describe_task)
def test_rule_matches_the_simulator_on_random_and_edge_states(task):
    expected, actual = compute_terminations(
        task, lambda simulator: [*generate_random_states(simulator), *generate_edge_states(simulator)]
    )
    assert actual == expected
    assert 10 <= sum(expected) <= len(expected) - 10


@pytest.mark.parametrize("robot", ROBOTS)
def test_rule_matches_the_simulator_in_episodes(robot):
    task = GymTask(f"{robot}-v5")
    env, rng = task.make_env(training=True), np.random.default_rng(0)
    env.reset(seed=0)
    states, expected = [], []
    while sum(expected) < 5:
        state, _, terminated, truncated, _ = env.step(rng.uniform(-1, 1, env.action_space.shape))
        states.append(state)
        expected.append(terminated)
        if terminated or truncated:
            env.reset()
    assert task.get_spec().is_terminal(torch.from_numpy(np.stack(states))).tolist() == expected


@pytest.mark.parametrize("robot", ROBOTS)
def test_rule_is_picklable_tensor_code(robot):
    spec = GymTask(f"{robot}-v5").get_spec()
    copy = pickle.loads(pickle.dumps(spec))
    assert copy == spec and hash(copy) == hash(spec)
    shape = (2, 3, *spec.observation_shape)
    assert copy.is_terminal(torch.empty(shape, device="meta")).shape == (2, 3)  # a host read would raise
    assert copy.is_terminal(torch.full(shape, nan)).all()


@pytest.mark.parametrize(
    "task",
    [
        GymTask("HalfCheetah-v5"),
        GymTask("Hopper-v5", {"terminate_when_unhealthy": False}),
        GymTask("Hopper-v5", {"healthy_state_range": [-20, 20]}),  # beyond the observation's velocity clip
        GymTask("InvertedDoublePendulum-v5", {"xml_file": "inverted_pendulum.xml"}),
        GymTask("MountainCarContinuous-v0"),
    ],
    ids=describe_task,
)
def test_no_rule_is_derived(task):
    assert task.get_spec().termination_rule is None


def test_user_registration_gets_a_rule_unless_it_adds_wrappers(monkeypatch):
    entry_point, options = gym.spec("Walker2d-v5").entry_point, {"healthy_z_range": (0.1, 3.0)}
    wrapper = WrapperSpec("NormalizeObservation", "gymnasium.wrappers:NormalizeObservation", {})
    for name, wrappers in ("Plain-v0", ()), ("Wrapped-v0", (wrapper,)):
        spec = GymnasiumSpec(name, entry_point, kwargs=options, additional_wrappers=wrappers)
        monkeypatch.setitem(gym.registry, name, spec)
    assert GymTask("Plain-v0").get_spec() == GymTask("Walker2d-v5", options, max_steps=10_000).get_spec()
    assert GymTask("Wrapped-v0").get_spec().termination_rule is None


def test_explicit_rule_takes_precedence():
    task = GymTask("Hopper-v5", termination_rule="datamodules.envs.mujoco.is_ant_terminal")
    assert task.get_spec().termination_rule is is_ant_terminal


@pytest.mark.parametrize("value", [1.0, [1.0], ["low", "high"], None])
def test_invalid_healthy_range(value):
    with pytest.raises(UserError, match="must be two numbers"):
        GymTask("Hopper-v5", {"healthy_z_range": value}).get_spec()
