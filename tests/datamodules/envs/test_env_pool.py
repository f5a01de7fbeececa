"""Evaluation episodes in worker subprocesses."""

import signal
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import psutil
import pytest
import torch

from datamodules import AtariTask, DMCTask, GymTask
from datamodules.envs.env_pool import EnvPool
from datamodules.envs.evaluation import run_evaluation_episodes
from datamodules.runtime.errors import InvalidEnvOutputError


@dataclass
class ObservationDependentPolicy:
    """A policy whose actions depend on the generator and on every pixel of the observation."""

    spec: object
    device = torch.device("cpu")

    def act_for_evaluation(self, observations, rng, policy_states):
        actions = self.spec.sample_random_actions((len(observations),), rng)
        pixel_sums = observations.sum((1, 2, 3))
        return (
            (actions + pixel_sums) % self.spec.actions
            if self.spec.discrete
            else actions * pixel_sums[:, None].sin()
        )


@pytest.mark.parametrize(
    "task",
    [
        pytest.param(DMCTask("reacher-easy", action_repeat=200, image_size=24), marks=pytest.mark.slow),
        AtariTask("breakout", max_steps=150),
    ],
    ids=["dmc", "atari"],
)
def test_episodes_do_not_depend_on_the_process_count_and_no_worker_leaks(task, monkeypatch):
    def run_episodes(env_pool, *stop_condition):
        episodes = run_evaluation_episodes(
            ObservationDependentPolicy(task.get_spec()), env_pool, 4, 3, 0, *stop_condition
        )
        return episodes and [
            (episode.seed, episode.episode_return, episode.actions, episode.observation)
            for episode in episodes
        ]

    with closing(EnvPool(task, 4)) as serial_pool:
        expected = run_episodes(serial_pool)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with closing(EnvPool(task, 4)) as parallel_pool:
        [worker_process] = (psutil.Process(worker.process.pid) for worker in parallel_pool.subprocess_workers)
        for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGUSR2:  # workers block these signals
            worker_process.send_signal(signal_number)
        assert run_episodes(parallel_pool, lambda: True) is None
        np.testing.assert_equal(run_episodes(parallel_pool), expected)

        worker_process.kill()
        with pytest.raises(ChildProcessError, match="status -9"):
            run_episodes(parallel_pool)
    assert not worker_process.is_running()


@pytest.mark.slow
def test_invalid_value_in_a_subprocess_is_raised_in_the_main_process(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    monkeypatch.setattr(GymTask, "parallel_evaluation", True)
    task = GymTask("Pendulum-v1", options={"g": float("nan")})
    with closing(EnvPool(task, 4)) as env_pool:
        env_pool.start_episodes({1: 0})  # episode 1 runs in the subprocess
        with pytest.raises(InvalidEnvOutputError, match=r"Pendulum-v1, at step 1 .* is nan"):
            env_pool.step({1: np.zeros(1, np.float32)})
