"""The LightningDataModule that collects experience online: one batch is one agent step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from lightning import LightningDataModule, Trainer
from torch import Tensor

from datamodules import ranks
from datamodules.envs import Task
from datamodules.envs.episode import Episode, StepResult
from datamodules.phases import PhaseIteration, PhaseSchedule
from datamodules.replay.buffer import ReplayBuffer
from datamodules.runtime.errors import UserError, validate_range
from datamodules.runtime.profiling import time_phase
from datamodules.runtime.seeding import derive_seed, make_generator
from datamodules.step import ActingPolicy, StepContext

DEV_RUN_WARMUP_STEPS = 100
"""The maximum number of agent steps of warm-up under ``fast_dev_run``."""


class ReplayDataModule(LightningDataModule):
    """Collects experience online with the agent that is being trained. Its one epoch is the whole run.

    Args:
        task: The task whose environment the agent acts in.
        steps: The training budget, in environment steps.
        seed: The seed for episodes, actions, minibatches and the noise in updates.
        warmup: The number of environment steps with uniformly random actions before learning starts.
        capacity: The maximum number of frames in the replay buffer. The oldest are overwritten first.
    """

    def __init__(
        self, task: Task, steps: int, seed: int = 1, warmup: int = 4000, capacity: int = 100_000
    ) -> None:
        super().__init__()
        validate_range(1, steps=steps)
        validate_range(0, warmup=warmup)
        validate_range(64, capacity=capacity)
        self.task, self.spec = task, task.get_spec()
        self.steps, self.seed, self.warmup = steps, seed, warmup
        action_repeat = self.spec.env_steps_per_action
        if steps % action_repeat:
            raise UserError(
                f"steps must be a multiple of {task.name}'s action repeat, {action_repeat}: "
                f"try {steps + -steps % action_repeat} for {steps}."
            )
        self.agent_steps = steps // action_repeat
        # Episodes truncated before their time limit need more slots. The replay buffer then grows.
        final_frame_count = self.agent_steps // ((self.spec.pixels and self.spec.time_limit) or 1)
        self.capacity = min(capacity, self.agent_steps + final_frame_count + 1)
        self.max_capacity = capacity
        self.env_steps = 0
        self.episode_count = 0
        self.physics_error_count = 0
        self.is_dev_run = self._is_fitting = False
        self._next_action: Any = None
        self.phase_schedule, self.phase_position = PhaseSchedule(), 0

    @property
    def pending_iteration(self) -> PhaseIteration | None:
        """The iteration of a training phase that precedes the next agent step, if any."""
        iteration = self.phase_schedule.get_due_iteration(self.phase_position, self.env_steps)
        return iteration if iteration and self._policy.make_sampler(self.replay_buffer).is_ready else None

    @property
    def is_finished(self) -> bool:
        return self.env_steps >= self.steps and not self.pending_iteration

    def get_resolved_options(self) -> dict[str, Any]:
        """Return the options whose values the constructor has derived, for the run's settings."""
        return {}

    def is_interval_boundary(self, period: int) -> bool:
        """Return whether the latest agent step reached a multiple of ``period`` environment steps, or 0.

        It is false until the training phases that follow this step are complete.
        """
        return self.spec.is_interval_boundary(self.env_steps, period) and not self.pending_iteration

    def setup(self, stage: str) -> None:
        assert self.trainer is not None
        self._is_fitting, self.is_dev_run = stage == "fit", bool(vars(self.trainer)["fast_dev_run"])
        if not self._is_fitting:
            return
        self.replay_buffer = ReplayBuffer(
            self.spec, self.capacity, self.trainer.strategy.root_device, self.max_capacity
        )
        self._next_action = None
        self.env_steps = self.episode_count = self.physics_error_count = self.phase_position = 0
        self.owns_environment = ranks.get_rank() == 0  # the other ranks have no environment
        if self.owns_environment:
            self.env = self.task.make_env(training=True)
        self.replay_buffer.start_episode(self._reset_environment())

    def teardown(self, stage: str) -> None:
        if stage == "fit" and self.owns_environment:
            self.env.close()

    def train_dataloader(self) -> "StepIterable":
        assert self.trainer is not None
        self._policy = cast(ActingPolicy, self.trainer.lightning_module)
        phases = self._policy.iterate_training_phases(self._get_warmup())
        self.phase_schedule = PhaseSchedule(phases, self.steps)
        return StepIterable(self, self._policy)

    def val_dataloader(self) -> range:
        """Return one placeholder batch, for which the agent runs its evaluation episodes."""
        return range(1)

    def test_dataloader(self) -> range:
        return self.val_dataloader()

    def transfer_batch_to_device(
        self, batch: StepContext, device: torch.device, dataloader_idx: int
    ) -> StepContext:
        return batch

    @time_phase("simulation")
    def collect_step(self, policy: ActingPolicy) -> StepContext:
        """Select an action with ``policy``, step the environment and store the transition."""
        env_step = self.env_steps
        result, episode_return, episode_success, physics_error = ranks.broadcast_from_rank_zero(
            lambda: self._step_environment(policy)
        )
        self.env_steps += self.spec.env_steps_per_action
        self.episode_count += result.reset
        if physics_error:  # the step has no real next observation
            self.physics_error_count += 1
            self.replay_buffer.truncate_episode()
            self.replay_buffer.start_episode(self._reset_environment())
        else:
            self.replay_buffer.stage_transition(
                *result, first_observation=self._reset_environment() if result.reset else None
            )
        step = StepContext(
            env_step,
            self._get_warmup(),
            episode_return,
            self.replay_buffer,
            self.seed,
            result.terminal,
            self._set_next_action,
            episode_success,
        )
        policy.write_transition(step)
        return step

    def start_phase_iteration(self, iteration: PhaseIteration) -> StepContext:
        """Return the batch of the pending ``iteration``, and count it as complete."""
        self.phase_position += 1
        self._next_action = None  # it was selected with the weights from before the phase
        return StepContext(
            self.env_steps, self._get_warmup(), None, self.replay_buffer, self.seed, phase=iteration
        )

    def sample_initial_states(self, state_count: int) -> Tensor:
        """Return initial states, [``state_count``, O]. The resets do not count toward ``steps``."""
        with self.task.make_env(training=True) as env:
            states = [
                env.reset(seed=derive_seed(self.seed, "initial state", index))[0]
                for index in range(state_count)
            ]
        return torch.from_numpy(np.stack(states))

    def state_dict(self) -> dict[str, Any]:
        return {
            "env_steps": self.env_steps,
            "episodes": self.episode_count,
            "physics_error_count": self.physics_error_count,
            "phase_position": self.phase_position,
            "store": self.replay_buffer.state_dict(),
            "episode": self.episode.state_dict() if self.owns_environment else None,
            "next_action": None if self._next_action is None else torch.tensor(self._next_action),
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.env_steps, self.episode_count = state_dict["env_steps"], state_dict["episodes"]
        self.physics_error_count = state_dict.get("physics_error_count", 0)  # absent in format 1
        self.phase_position = state_dict.get("phase_position", 0)
        if not self._is_fitting:
            return
        if self.env_steps > self.steps:
            raise UserError(f"The checkpoint is at step {self.env_steps}, which exceeds steps={self.steps}.")
        self.replay_buffer.load_state_dict(state_dict["store"])
        if not ranks.broadcast_from_rank_zero(lambda: self._restore_episode(state_dict["episode"])):
            self.replay_buffer.truncate_episode()
            self.episode_count += 1
            self.replay_buffer.start_episode(self._reset_environment())
        elif (action := state_dict.get("next_action")) is not None:
            self._next_action = action.numpy().copy()[()]

    def _get_warmup(self) -> int:
        dev_run_warmup = DEV_RUN_WARMUP_STEPS * self.spec.env_steps_per_action
        return min(self.warmup, dev_run_warmup) if self.is_dev_run else self.warmup

    def _set_next_action(self, action: Any) -> None:
        self._next_action = action

    def _step_environment(self, policy: ActingPolicy) -> tuple[StepResult, float | None, bool | None, bool]:
        """Return the step result, the episode's return and success if it ended, and ``physics_error``."""
        episode = self.episode
        result = episode.step(self._select_action(policy))
        if not result.reset:
            return result, None, None, False
        return result, episode.episode_return, episode.is_success, episode.physics_error

    @time_phase("acting")
    def _select_action(self, policy: ActingPolicy) -> np.ndarray:
        if self._next_action is not None:
            action, self._next_action = self._next_action, None
            return action
        rng = make_generator(self.replay_buffer.device, self.seed, "act", self.env_steps)
        if self.env_steps >= self._get_warmup():
            observation = torch.from_numpy(self.episode.observation).to(self.replay_buffer.device)
            actions = policy.act(observation[None], rng, True, [self.episode.policy_state])
        else:
            actions = self.spec.sample_random_actions((1,), rng)
        return actions.cpu().numpy()[0]

    def _reset_environment(self) -> np.ndarray:
        """Start the episode with index ``episode_count``, and return its first observation on all ranks."""
        if self.owns_environment:
            self.episode = Episode(self.env, derive_seed(self.seed, "episode", self.episode_count))
        return ranks.broadcast_from_rank_zero(lambda: self.episode.observation)

    def _restore_episode(self, state: dict[str, Any]) -> bool:
        """Replay the episode saved in ``state``, and return whether it reached the saved state."""
        if (episode := Episode.replay_from_state(self.env, state)) is None:
            print(
                "note: the environment did not reproduce the saved episode, so it is truncated.", flush=True
            )
        self.episode = episode or self.episode
        return episode is not None


@dataclass(frozen=True)
class StepIterable:
    """Yields agent steps and phase iterations. A DataLoader around it would advance the global generator."""

    datamodule: ReplayDataModule
    policy: ActingPolicy

    def __len__(self) -> int:
        # Defining `__len__` disables Lightning's prefetch, which would select an action before the previous
        # update. One extra batch keeps the epoch incomplete in checkpoints, so a run can resume with a
        # larger `steps`.
        return self.datamodule.agent_steps + self.datamodule.phase_schedule.iteration_count + 1

    def __iter__(self) -> Iterator[StepContext]:
        while not self.datamodule.is_finished:
            if iteration := self.datamodule.pending_iteration:
                yield self.datamodule.start_phase_iteration(iteration)
                continue
            step = self.datamodule.collect_step(self.policy)
            # fast_dev_run limits the number of batches, which must not be spent on the warm-up.
            if not self.datamodule.is_dev_run or self.policy.is_learning(step):
                yield step

    def state_dict(self) -> dict[str, Any]:
        """Return nothing, since the DataModule has the state. Without this method Lightning warns."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Do nothing: see :meth:`state_dict`."""


def find_datamodule_key(checkpoint: dict[str, Any]) -> str:
    """Return the key of the DataModule's state in ``checkpoint``, which is the name of its class."""
    return next((key for key in checkpoint if str(key).endswith("DataModule")), ReplayDataModule.__qualname__)


def get_datamodule(trainer: Trainer) -> ReplayDataModule:
    """Return the ``ReplayDataModule`` that ``trainer`` is fitting."""
    datamodule = getattr(trainer, "datamodule", None)
    if not isinstance(datamodule, ReplayDataModule):
        raise UserError("Agents require a ReplayDataModule: call trainer.fit(agent, datamodule=...).")
    return datamodule
