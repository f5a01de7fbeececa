"""Restoring episodes on the real simulators."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.config.presets import list_benchmark_tasks
from datamodules import AtariTask, DMCTask
from datamodules.envs.episode import Episode


@pytest.mark.parametrize("name", [*list_benchmark_tasks()["dmc"], "qbert", "seaquest", "kung_fu_master"])
def test_episode_is_restored_exactly_in_a_new_environment(name):
    task = DMCTask(name, image_size=32, shadows=False) if "-" in name else AtariTask(name)
    actions = task.get_spec().sample_random_actions((60,), torch.Generator().manual_seed(0)).numpy()
    with task.make_env(training=True) as used_env, task.make_env(training=True) as new_env:
        for seed in (1, 2):  # the first episode must not affect the second
            episode = Episode(used_env, seed)
            for action in actions[:40]:
                episode.step(action)
        restored = Episode.replay_from_state(new_env, episode.state_dict())
        for action in actions[40:]:
            np.testing.assert_equal(tuple(restored.step(action)), tuple(episode.step(action)))
    assert restored.episode_return == episode.episode_return


def test_dmc_restore_compares_the_physics_state_and_ignores_the_renderer():
    task = DMCTask("cartpole-swingup_sparse", image_size=32, shadows=False)
    with (
        task.make_env(training=True) as env,
        replace(task, shadows=True).make_env(training=True) as other_env,
    ):
        other_env.unwrapped.simulator.physics.model.light_active[:] = False
        episode = Episode(env, seed=1)
        for action in np.float32([[0.5], [-1], [0.25]]):
            episode.step(action)
        state = episode.state_dict()
        restored = Episode.replay_from_state(other_env, state)
        assert np.abs(restored.observation.astype(int) - episode.observation).max() > 10

        other_env.unwrapped.simulator.physics.model.opt.gravity[2] = -1  # the score stays 0
        assert Episode.replay_from_state(other_env, state) is None
        del state["simulator_state"]  # as in format 1
        assert len(Episode.replay_from_state(env, state).actions) == 3
