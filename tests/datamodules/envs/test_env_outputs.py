"""Invalid environment outputs, non-deterministic episodes, and diverged simulations."""

import json
from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from benchmarks import train
from datamodules import DMCTask, GymTask, MuJoCoTask
from datamodules.envs.env_pool import EnvPool
from datamodules.envs.episode import Episode
from datamodules.envs.evaluation import run_evaluation_episodes
from datamodules.runtime.errors import InvalidEnvOutputError
from tests.helpers.scripted_env import ENV_ID, EPISODE_LENGTH, IMAGE, VECTOR, ScriptedEnv, make_task
from tests.helpers.toys import make_small_state_agent

ACTION = np.zeros(3, np.float32)
FLOAT_IMAGE = Box(0, 1, IMAGE.shape)


def run_steps(env, step_count, action=ACTION, seed=0):
    episode = Episode(env, seed)
    for _ in range(step_count):
        episode.step(action)
    return episode


@pytest.mark.parametrize("clip_rewards", [False, True])
@pytest.mark.parametrize(
    "reward", [np.full(1, 5.0), np.full((1, 1), 5), [5], np.float16(5), torch.tensor([5.0])]
)
def test_reward_with_one_element_is_a_number(reward, clip_rewards):
    overrides = {"reward": reward, "terminated": np.zeros(1, bool)}
    task = make_task(env_options={"overrides": overrides}, clip_rewards=clip_rewards)
    episode = run_steps(task.make_env(training=True), 4)
    assert (episode.episode_return, episode.rewards[-1], episode.done) == (
        11,
        1 if clip_rewards else 5,
        False,
    )


@pytest.mark.parametrize(
    ("space", "overrides", "message"),
    [
        (VECTOR, {"reward": np.nan}, "reward is nan, expected a finite"),
        (VECTOR, {"reward": -np.inf}, "reward is -inf"),
        (VECTOR, {"reward": 1e39}, "reward is 1e+39"),
        (VECTOR, {"reward": None}, "reward is None, expected one number"),
        (VECTOR, {"reward": np.ones(2)}, "reward is array([1., 1.]), expected one number"),
        (VECTOR, {"terminated": [True, False]}, "terminated is [True, False], expected one bool"),
        (VECTOR, {"info": None}, "info is None"),
        (VECTOR, {"observation": [0, np.nan, 0]}, "observation[1] is nan"),
        (VECTOR, {"observation": [0, 0, 1e300]}, "observation[2] is 1e+300"),
        (VECTOR, {"observation": np.zeros(4)}, "the shape of observation is (4,), expected (3,)"),
        (VECTOR, {"observation": None}, "observation is None"),
        (VECTOR, {"observation": [0, [1, 2], 3]}, "expected a numeric array"),
        (VECTOR, {"observation": "abc"}, "observation is 'abc'"),
        (Discrete(4), {"observation": -1}, "observation is -1, expected an element of Discrete(4)"),
        (Dict(arm=VECTOR), {"observation": {"leg": 0}}, "expected an entry 'arm'"),
        (Dict(arm=VECTOR), {"observation": {"arm": [np.inf, 0, 0]}}, "observation['arm'][0] is inf"),
        (IMAGE, {"observation": np.zeros((3, 40, 48), np.uint8)}, "is (3, 40, 48), expected (40, 48, 3)"),
        (IMAGE, {"observation": np.full(IMAGE.shape, 0.5)}, "is 0.5, expected a value of dtype uint8"),
        (FLOAT_IMAGE, {"observation": np.full(IMAGE.shape, np.nan)}, "observation[0, 0, 0] is nan"),
        (FLOAT_IMAGE, {"observation": np.full(IMAGE.shape, 200.0)}, "is 200.0, expected a value within"),
    ],
)
def test_invalid_output_fails_at_its_step(space, overrides, message):
    task = make_task(space, env_options={"overrides": overrides}, clip_rewards=True)
    episode = run_steps(task.make_env(training=True), 3)
    with pytest.raises(InvalidEnvOutputError, match=r"^Scripted-v0, at step 4 of the episode") as error:
        episode.step(ACTION)
    assert message in str(error.value) and "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("overrides", "override_step", "message"),
    [
        ({"observation": np.full(3, np.nan)}, 0, r"at reset .*observation\[0\] is nan"),
        ({"observation": np.zeros(2)}, 1, r"at step 1 .*shape of observation is \(2,\)"),
        ({"reward": np.inf}, 2, "at step 2 .* reward is inf"),
        ({"info": {"learning_reward": np.nan}}, 2, "at step 2 .* learning_reward is nan"),
    ],
)
def test_environment_of_a_custom_task_is_validated(overrides, override_step, message):
    with pytest.raises(InvalidEnvOutputError, match=f"ScriptedEnv, {message}"):
        run_steps(ScriptedEnv(overrides=overrides, override_step=override_step), 2)


def test_reset_without_info_is_rejected(monkeypatch):
    monkeypatch.setattr(ScriptedEnv, "reset", lambda *_, **__: np.zeros(3))
    with pytest.raises(InvalidEnvOutputError, match=r"result of reset .* expected \(observation, info\)"):
        Episode(make_task().make_env(training=True), seed=0)


def test_non_finite_action_does_not_reach_the_environment():
    env = make_task().make_env(training=True)
    with pytest.raises(FloatingPointError, match="action is not finite"):
        run_steps(env, 1, np.float32([0, np.nan, 0]))
    assert env.unwrapped.actions == []


@pytest.mark.parametrize(("evaluation_period", "expected_env_steps"), [("null", 3), (10, 0)])
def test_invalid_reward_fails_the_run_with_valid_json(evaluation_period, expected_env_steps, tmp_path):
    arguments = f"--task={ENV_ID}", "--method=sac", "--steps=20", "--data.warmup=10", "--logging.wandb=false"
    options = "--env.options.overrides.reward=.nan", f"--evaluation.every={evaluation_period}"
    with pytest.raises(InvalidEnvOutputError):
        train.main([*arguments, *options, f"--out={tmp_path}"])
    record = json.loads(next(tmp_path.glob("sac/*/*/result.json")).read_text(), parse_constant=pytest.fail)
    assert (record["status"], record["env_steps"]) == ("failed", expected_env_steps)
    assert "Scripted-v0, at step 4" in record["error"] and "reward is nan" in record["error"]


@pytest.mark.parametrize("step_count", [0, 3])
@pytest.mark.parametrize("space", [VECTOR, IMAGE])
@pytest.mark.parametrize("seeded", [False, True])
def test_episode_is_restored_only_if_its_observations_are_reproduced(seeded, space, step_count):
    env = make_task(space, env_options={"seeded": seeded}).make_env(training=True)
    assert (Episode.replay_from_state(env, run_steps(env, step_count).state_dict()) is not None) == seeded


@pytest.mark.parametrize(("difference", "is_restored"), [(1, True), (50, False)])
def test_restore_tolerates_rounding_but_not_one_changed_pixel(difference, is_restored):
    images = np.zeros((2, *IMAGE.shape), np.uint8)
    images[1, 20, 20] = difference
    saved_env, new_env = (
        make_task(IMAGE, env_options={"overrides": {"observation": image}}).make_env(training=True)
        for image in images
    )
    state = run_steps(saved_env, EPISODE_LENGTH - 1).state_dict()
    assert (Episode.replay_from_state(new_env, state) is not None) == is_restored


def get_physics_data(env):
    base_env = env.unwrapped
    return base_env.simulator.physics.data if hasattr(base_env, "simulator") else base_env.data


@pytest.mark.parametrize("velocity", [9e9, np.nan])
@pytest.mark.parametrize(
    "task",
    [
        DMCTask("walker-run", image_size=16, shadows=False),
        MuJoCoTask("walker2d-nt"),
        GymTask("HalfCheetah-v5"),
    ],
    ids=lambda task: task.name,
)
def test_diverged_simulation_truncates_only_its_episode(task, velocity, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes its warnings to a file in the working directory
    action = np.full(6, 0.5, np.float32)
    with task.make_env(training=True) as env:
        expected = run_steps(env, 3, action, seed=1)
        episode = run_steps(env, 2, action)
        episode_return, last_frame_channels = (
            episode.episode_return,
            slice(-task.get_spec().frame_shape[0], None),
        )
        last_frame = episode.observation[last_frame_channels]
        get_physics_data(env).qvel[:] = velocity
        result = episode.step(action)
        assert (result.reset, result.terminal, episode.physics_error) == (True, False, True)
        assert episode.episode_return == episode_return
        np.testing.assert_array_equal(result.observation[last_frame_channels], last_frame)

        actual = run_steps(env, 3, action, seed=1)
    assert (actual.episode_return, actual.done, actual.physics_error) == (
        expected.episode_return,
        False,
        False,
    )
    np.testing.assert_array_equal(actual.observation, expected.observation)


def test_diverged_dmc_reset_samples_another_initial_state(monkeypatch):
    with DMCTask("cartpole-balance", image_size=16, shadows=False).make_env(training=True) as env:
        simulator_task, velocities = env.unwrapped.simulator.task, iter([np.nan, 0.25])

        def initialize_episode(physics):
            physics.data.qvel[:] = next(velocities)
            physics.step()

        monkeypatch.setattr(simulator_task, "initialize_episode", initialize_episode)
        env.reset(seed=0)
        assert get_physics_data(env).qvel.tolist() == pytest.approx([0.25, 0.25], abs=0.01)


def test_evaluation_scores_a_diverged_episode_up_to_the_error(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    task = GymTask("HalfCheetah-v5", max_steps=5)
    with closing(EnvPool(task, 2)) as env_pool:

        def inject_divergence():
            episode = env_pool.local_worker.episodes[1]
            if len(episode.actions) == 2:
                get_physics_data(episode.env).qvel[:] = np.inf

        episodes = run_evaluation_episodes(
            make_small_state_agent("sac", task.get_spec()), env_pool, 2, 0, 0, inject_divergence
        )
    assert [(len(episode.actions), episode.physics_error) for episode in episodes] == [(5, False), (3, True)]
    assert episodes[1].episode_return == sum(episodes[1].rewards[:2])
