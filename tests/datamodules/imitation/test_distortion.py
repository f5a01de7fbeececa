"""Distorted sequences, and rollouts along them."""

import numpy as np
import pytest

from datamodules.envs.episode import Episode
from datamodules.imitation import CorrectionDataModule
from datamodules.imitation.distortion import DistortedActionTask
from datamodules.imitation.rollouts import RolloutCollector
from tests.helpers.imitation import DATASET_ID, UnstableEnv, UnstableTask

pytestmark = pytest.mark.usefixtures("dataset_path")


def make_task(has_random_start=False, **options):
    sequences = CorrectionDataModule(UnstableTask(), 16, demonstrations=DATASET_ID, **options).sequences
    return DistortedActionTask("unstable", UnstableTask(), sequences, has_random_start)


def run_episode(env, seed, select_action=lambda observation: observation[:1]):
    episode = Episode(env, seed)
    while not episode.done:
        episode.step(select_action(episode.observation))
    return episode


def test_noise_is_uniform_and_unclipped():
    sequences = make_task(distortion=1.5).sequences
    noise = np.array([actions - each.actions for each, actions in map(sequences.make_sequence, range(100))])
    assert 1.49 < np.abs(noise).max() <= 1.5
    assert noise.mean() == pytest.approx(0, abs=0.05) and noise.var() == pytest.approx(1.5**2 / 3, rel=0.05)


def test_undistorted_sequence_reproduces_its_demonstration():
    env = make_task(distortion=0.0).make_env(training=True)
    episode = run_episode(env, seed=0)
    assert episode.is_success
    np.testing.assert_array_equal(np.array(episode.states)[:, 1:], env.demonstration.states)
    np.testing.assert_array_equal(episode.actions, env.demonstration.actions)


def test_distorted_sequences_fail_unless_they_are_corrected():
    env = make_task(distortion=0.5).make_env(training=False)
    assert np.mean([run_episode(env, seed).is_success for seed in range(400)]) == pytest.approx(
        0.04, abs=0.03
    )
    assert all(run_episode(env, seed, lambda inputs: -2 * inputs[1:]).is_success for seed in range(20))


@pytest.mark.parametrize(("expert_return", "expected"), [(37.0, True), (38.0, False), (-5.0, True)])
def test_success_requires_most_of_the_return_of_the_demonstration(expert_return, expected):
    task = make_task(distortion=0.0)
    task.sequences.demonstrations = [task.sequences.demonstrations[0]._replace(episode_return=expert_return)]
    assert run_episode(task.make_env(training=True), seed=0).is_success is expected


def test_evaluation_does_not_use_the_training_sequences():
    task = make_task(sequence_count=2)
    training, evaluation = (
        {env.reset(seed=seed)[0][0] for seed in range(20)} for env in map(task.make_env, (True, False))
    )
    assert len(training) == 2 and len(evaluation) == 20 and not training & evaluation


def test_episode_starts_in_the_first_third_and_before_termination():
    task = make_task(has_random_start=True, distortion=2.0, sequence_count=10)
    env, start_indices, UnstableEnv.total_step_count = task.make_env(training=True), set(), 0
    for seed in range(300):
        assert abs(env.reset(seed=seed)[0][1]) <= 1
        start_indices.add(env.step_index)
    assert start_indices == set(range(10)) and min(task.sequences.start_limits.values()) < 10
    assert task.sequences.replayed_step_count == UnstableEnv.total_step_count


def test_rollouts_continue_episodes_and_mark_their_ends():
    collector, rollouts = RolloutCollector([UnstableEnv(), UnstableEnv()], seed=0), []
    for _ in range(2):
        for _ in range(20):
            collector.step_envs(np.float32([-2 * collector.observations[-1][0], [3]]))
        rollouts.append(collector.finish_rollout())
    first, second = rollouts
    assert (first.observations[-1] == second.observations[0]).all() and second.rollout_index == 1
    assert first.not_done[:, 0].all() and (~second.not_done[:, 0]).nonzero().tolist() == [[9]]
    states, not_done = first.observations[:, 1, 0], first.not_done[:, 1]
    assert (first.actions[:, 1] == 3).all() and (~not_done).sum() >= 3
    np.testing.assert_allclose(states[1:][not_done], 1.2 * states[:-1][not_done] + 0.2, atol=1e-6)
    assert (states[1:][~not_done].abs() <= 0.1).all()


def test_episode_that_cannot_be_replayed_is_truncated(capsys):
    collector, restored = (RolloutCollector([UnstableEnv(growth)], seed=0) for growth in (1.2, 1.0))
    collector.step_envs(np.zeros((1, 1), np.float32))
    restored.load_state_dict(collector.state_dict())
    assert not restored.finish_rollout().not_done.any() and "truncated" in capsys.readouterr().out
