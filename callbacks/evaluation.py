"""Evaluation of the policy, in environments that are separate from the training environment."""

from statistics import fmean
from typing import Any

from lightning import Trainer

from callbacks.checkpoints import is_stop_requested
from datamodules import ReplayDataModule, get_datamodule, ranks
from datamodules.envs.env_pool import EnvPool
from datamodules.envs.evaluation import run_evaluation_episodes, summarize_episodes
from datamodules.runtime.errors import validate_range
from datamodules.runtime.profiling import time_phase
from datamodules.runtime.seeding import make_generator
from modules.core.agent import Agent
from modules.core.loop_adapter import Evaluator
from modules.core.trainer_state import is_last_step, publish_metrics


class Evaluation(Evaluator):
    """Runs complete episodes without exploration, periodically and at the end of training.

    Args:
        episodes: The number of episodes in each evaluation.
        every: The interval between evaluations in environment steps, starting at step 0. None evaluates
            only the final policy.

    Attributes:
        history: The ``env_steps`` and the episode ``returns`` of each evaluation.
    """

    def __init__(self, episodes: int = 10, every: int | None = 5000) -> None:
        validate_range(1, episodes=episodes, every=every)
        self.episodes, self.every = episodes, every
        self.history: list[dict[str, Any]] = []
        self.env_pool: EnvPool | None = None
        self._phase_position = 0  # at the latest evaluation

    @property
    def score(self) -> float | None:
        """The mean return of the latest evaluation."""
        return fmean(self.history[-1]["returns"]) if self.history else None

    def is_current(self, datamodule: ReplayDataModule) -> bool:
        """Return whether the latest evaluation follows the latest batch of ``datamodule``."""
        position = (self.history[-1]["env_steps"], self._phase_position) if self.history else None
        return position == (datamodule.env_steps, datamodule.phase_position)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self._evaluate_if_due(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._evaluate_if_due(trainer)

    def on_train_end(self, *_: Any) -> None:
        if self.env_pool is not None:
            self.env_pool.close()
        self.env_pool = None

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "phase_position": self._phase_position}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.history = state_dict["history"]
        self._phase_position = state_dict.get("phase_position", 0)

    def _evaluate_if_due(self, trainer: Trainer) -> None:
        datamodule = get_datamodule(trainer)
        is_periodic = self.every and not datamodule.is_dev_run and datamodule.is_interval_boundary(self.every)
        if self.is_current(datamodule) or not (is_periodic or is_last_step(trainer)):
            return
        if result := ranks.broadcast_from_rank_zero(lambda: self._evaluate_policy(trainer)):
            returns, metrics = result
            # If max_steps ended an earlier fit inside a training phase, this step has an evaluation already.
            self.history = [entry for entry in self.history if entry["env_steps"] != datamodule.env_steps]
            self._phase_position = datamodule.phase_position
            self.history.append({"env_steps": datamodule.env_steps, "returns": returns})
            self.has_new_result = True
            publish_metrics(trainer, metrics)

    @time_phase("evaluation")
    def _evaluate_policy(self, trainer: Trainer) -> tuple[list[float], dict[str, float]] | None:
        """Return the episodes' returns and the metrics, or None if a stop signal aborts the evaluation."""
        datamodule, agent = get_datamodule(trainer), trainer.lightning_module
        assert isinstance(agent, Agent)
        episode_count = 1 if datamodule.is_dev_run else self.episodes
        if self.env_pool is None:  # reused, because its subprocesses take seconds to start
            self.env_pool = EnvPool(datamodule.task, episode_count)
        seed, env_steps = datamodule.seed, datamodule.env_steps
        episodes = run_evaluation_episodes(
            agent, self.env_pool, episode_count, seed, env_steps, lambda: is_stop_requested(trainer)
        )
        if episodes is None:
            return None
        metrics = summarize_episodes(episodes, "eval")
        if not datamodule.spec.pixels:
            dtype = next(agent.parameters()).dtype
            trajectories = [episode.get_trajectory(agent.device, dtype) for episode in episodes]
            rng = make_generator(agent.device, seed, "analysis", env_steps)
            metrics |= agent.compute_diagnostics(trajectories, rng)
        return [episode.episode_return for episode in episodes], metrics
