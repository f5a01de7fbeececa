"""Runs evaluation episodes in parallel, in this process and in worker subprocesses.

Threads would not help: the Atari emulator holds the GIL, and Mesa renders one frame at a time.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import cloudpickle
import numpy as np
import torch

from datamodules.envs import Task
from datamodules.envs.episode import Episode
from datamodules.envs.rendering import get_chosen_renderer_variables
from datamodules.runtime.errors import InvalidEnvOutputError
from datamodules.runtime.processes import get_import_path_variables

MAX_PROCESSES = 10
MIN_EPISODES_FOR_SUBPROCESSES = 4

ArraysByEpisode = dict[int, np.ndarray]
"""Observations or actions, by episode index."""

WorkerMethod = Callable[..., dict[int, Any]]
"""A method of :class:`EnvWorker`."""


class EnvPool:
    """Distributes evaluation episodes over as many processes as PyTorch has threads.

    An episode is a function of its seed and actions, so the result does not depend on the process count.

    Args:
        task: The task whose environments the workers create.
        episode_count: The number of concurrent episodes.
    """

    def __init__(self, task: Task, episode_count: int) -> None:
        is_parallel = task.parallel_evaluation and episode_count >= MIN_EPISODES_FOR_SUBPROCESSES
        self.process_count = min(torch.get_num_threads(), episode_count, MAX_PROCESSES) if is_parallel else 1
        self.local_worker = EnvWorker(task)
        self.subprocess_workers = [SubprocessEnvWorker(task) for _ in range(self.process_count - 1)]

    def start_episodes(self, seeds: dict[int, int]) -> ArraysByEpisode:
        """Start one episode for each of ``seeds``, discarding any others. Return their observations."""
        return self._dispatch(EnvWorker.start_episodes, seeds)

    def step(self, actions: ArraysByEpisode) -> ArraysByEpisode:
        """Apply ``actions``, and return the next observations of the episodes that have not ended."""
        return self._dispatch(EnvWorker.step, actions)

    def finish_episodes(self) -> dict[int, Episode]:
        """Close the environments, and return the episodes without them."""
        return self._dispatch(EnvWorker.finish_episodes)

    def close(self) -> None:
        self.local_worker.finish_episodes()
        for worker in self.subprocess_workers:
            worker.close()

    def _dispatch(self, method: WorkerMethod, *arguments: dict[int, Any]) -> dict[int, Any]:
        """Call ``method`` on every worker, and merge the results by episode index.

        Each of ``arguments`` is sharded by ``episode_index % process_count``.
        """
        local_shards, *subprocess_shards = (
            [
                {
                    index: value
                    for index, value in argument.items()
                    if index % self.process_count == worker_index
                }
                for argument in arguments
            ]
            for worker_index in range(self.process_count)
        )
        for worker, shards in zip(self.subprocess_workers, subprocess_shards, strict=True):
            worker.send_command(method, shards)
        results = method(self.local_worker, *local_shards)
        for worker in self.subprocess_workers:
            results |= worker.receive_result()
        return dict(sorted(results.items()))


class EnvWorker:
    """Runs the episodes of one process."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.episodes: dict[int, Episode] = {}

    def start_episodes(self, seeds: dict[int, int]) -> ArraysByEpisode:
        self.finish_episodes()
        for index, seed in seeds.items():
            self.episodes[index] = Episode(self.task.make_env(training=False), seed)
        return {index: episode.observation for index, episode in self.episodes.items()}

    def step(self, actions: ArraysByEpisode) -> ArraysByEpisode:
        results = {index: self.episodes[index].step(action) for index, action in actions.items()}
        return {index: result.observation for index, result in results.items() if not result.reset}

    def finish_episodes(self) -> dict[int, Episode]:
        episodes, self.episodes = self.episodes, {}
        for episode in episodes.values():
            episode.env.close()
            del episode.env
        return episodes


class SubprocessEnvWorker:
    """Runs an :class:`EnvWorker` in a subprocess, which exits when this process does."""

    def __init__(self, task: Task) -> None:
        self.connection, child_connection = Pipe()
        variables = {"LP_NUM_THREADS": "0", "OMP_NUM_THREADS": "1"}
        variables |= get_import_path_variables() | get_chosen_renderer_variables()
        program = f"from {__name__} import serve_commands; serve_commands({child_connection.fileno()})"
        # The child inherits the mask, so a signal to the process group lets this process shut down cleanly.
        previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.process = subprocess.Popen(
                [sys.executable, "-c", program],
                pass_fds=[child_connection.fileno()],
                env=os.environ | variables,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)
            child_connection.close()
        self.connection.send_bytes(cloudpickle.dumps(task))  # its class may be in the user's __main__

    def send_command(self, method: WorkerMethod, arguments: list[dict[int, Any]]) -> None:
        with suppress(ConnectionError):  # receive_result reports the exit status
            self.connection.send((method, arguments))

    def receive_result(self) -> dict[int, Any]:
        try:
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            raise ChildProcessError(
                f"An evaluation worker process exited with status {self.process.wait()}."
            ) from None
        if isinstance(result, InvalidEnvOutputError):
            raise result
        return result

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.connection.close()


def serve_commands(descriptor: int) -> None:
    """Run the commands received on the file ``descriptor`` until the parent closes the connection."""
    connection = Connection(descriptor)
    with suppress(EOFError, ConnectionError):
        worker = EnvWorker(connection.recv())
        while True:
            method, arguments = connection.recv()
            try:
                connection.send(method(worker, *arguments))
            except InvalidEnvOutputError as error:
                connection.send(error)
