"""The ring buffer of real experience, which stores each frame once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.envs import EnvSpec
from datamodules.replay.staging import StagingBuffer

COLUMNS = (
    "frames",
    "actions",
    "rewards",
    "has_transition",
    "terminal",
    "reset",
    "steps_since_start",
    "priority",
)
"""The columns that a checkpoint stores. :meth:`ReplayBuffer.rebuild_index` derives ``INDEX_COLUMNS``."""

INDEX_COLUMNS = ("slots", "transitions_before", "transition_slots")
COUNTERS = ("write_count", "max_sequence_length", "current_sequence_length")

CHECKPOINT_KEYS = {
    "frames": "frames",
    "actions": "actions",
    "rewards": "rewards",
    "has_transition": "acted",
    "terminal": "terminal",
    "reset": "reset",
    "steps_since_start": "age",
    "priority": "priority",
    "initial_priority": "new_priority",
    "write_count": "count",
    "max_sequence_length": "longest",
    "current_sequence_length": "newest_age",
}
"""The ``state_dict`` key of each saved attribute. The keys are part of the checkpoint format."""

STAGED_COLUMNS = (*COLUMNS[:-1], "slots", "transitions_before")
STAGED_ROW_COUNT = 3
"""The rows of one agent step: its transition, the next observation, and a new episode's first observation."""


class ReplayBuffer:
    """A ring buffer on the training device. Slot t holds the last frame of s_t and the transition from s_t.

    Slots are numbered from the start of the run, and slot t is stored in row ``t % capacity``. The newest
    slot holds the current observation, which has no action yet. A time limit uses one extra slot, without a
    transition, for the final frame to bootstrap from. So does a terminal state, which is a target for
    dynamics models; a terminal image is not stored.

    A write has two steps: :meth:`stage_transition` on the host, and :meth:`write_staged`, which a CUDA graph
    can capture.

    Args:
        spec: The shapes of observations and actions.
        capacity: The number of rows to allocate.
        device: The device of all columns.
        max_capacity: The buffer grows to this many rows before it overwrites any. Defaults to ``capacity``.

    Attributes:
        has_transition: Whether a transition starts at the slot.
        terminal: Whether that transition is terminal for bootstrapping.
        reset: Whether the environment was reset after that transition.
        steps_since_start: The number of slots since the last terminal transition or reset, which bounds the
            slot's frame stack.
        priority: The transition's weight in prioritized sampling.
        initial_priority: The priority of a new transition.
        slots: The slot that each row holds.
        transitions_before: The number of transitions that start before the slot, up to a constant offset.
        transition_slots: Its inverse: transition k starts at slot ``transition_slots[k % capacity]``.
        write_count: The number of slots written so far.
        device_write_count: ``write_count`` as a tensor of shape [1].
        max_sequence_length: The largest number of consecutive transitions of which at most the last is
            terminal or resets.
        current_sequence_length: The ``steps_since_start`` of the newest slot, on the host.
    """

    host_only_attributes = (*COUNTERS, "_staging")
    unsnapshotted_attributes = ("frames",)

    def __init__(
        self,
        spec: EnvSpec,
        capacity: int,
        device: torch.device | str = "cpu",
        max_capacity: int | None = None,
    ) -> None:
        self.spec, self.device, self.max_capacity = spec, torch.device(device), max_capacity or capacity
        self._allocate_columns(capacity)
        self.initial_priority = torch.ones((), dtype=torch.float64, device=device)
        self.device_write_count = torch.zeros(1, dtype=torch.long, device=device)
        columns = {name: getattr(self, name) for name in STAGED_COLUMNS}
        self._staging = StagingBuffer(
            {name: ((STAGED_ROW_COUNT, *column.shape[1:]), column.dtype) for name, column in columns.items()},
            self.device,
        )
        self.write_count = 0
        self.max_sequence_length = 0
        self.current_sequence_length = 0

    @property
    def oldest_slot(self) -> int:
        return max(0, self.write_count - self.capacity)

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, name).nbytes for name in (*COLUMNS, *INDEX_COLUMNS))

    def start_episode(self, observation: np.ndarray) -> None:
        """Store the first ``observation`` of an episode."""
        self._stage_observation(observation, steps_since_start=0, first_index=0)
        self._staging.copy_to_device(non_blocking=False)
        self.write_staged()

    def add_transition(
        self, action: Any, reward: float, observation: np.ndarray, terminal: bool, reset: bool
    ) -> None:
        """Store the transition from the current observation to ``observation``.

        If ``reset`` is true, call :meth:`start_episode` next.
        """
        self.stage_transition(action, reward, observation, terminal, reset, non_blocking=False)
        self.write_staged()

    def stage_transition(
        self,
        action: Any,
        reward: float,
        observation: np.ndarray,
        terminal: bool,
        reset: bool,
        first_observation: np.ndarray | None = None,
        non_blocking: bool = True,
    ) -> None:
        """Copy a transition and, after a reset, the next ``first_observation`` to the device in one transfer.

        The caller must run :meth:`write_staged` and synchronize with the device before the next call.
        """
        transition = {
            "actions": action,
            "rewards": reward,
            "has_transition": True,
            "terminal": terminal,
            "reset": reset,
        }
        # Unused staged rows repeat the last used one, which is always the newest slot.
        for name, rows in self._staging.host_arrays.items():
            rows[:] = np.asarray(transition[name]) if name in transition else rows[-1]
        self.max_sequence_length = max(self.max_sequence_length, self.current_sequence_length + 1)
        if not (terminal and reset and self.spec.pixels):
            self._stage_observation(
                observation, 0 if terminal else self.current_sequence_length + 1, first_index=1
            )
        if first_observation is not None:
            self._stage_observation(first_observation, steps_since_start=0, first_index=2)
        self._staging.copy_to_device(non_blocking)

    def write_staged(self) -> None:
        """Copy the staged rows into the columns. It is idempotent until the next update."""
        staged = self._staging.device_tensors
        rows = staged["slots"] % self.capacity
        for name in STAGED_COLUMNS:
            getattr(self, name).index_copy_(0, rows, staged[name])
        self.priority.index_copy_(0, rows, self.initial_priority.expand(STAGED_ROW_COUNT))
        self.transition_slots.index_copy_(
            0, staged["transitions_before"][:1] % self.capacity, staged["slots"][:1]
        )
        self.device_write_count.copy_(staged["slots"][-1:] + 1)

    def truncate_episode(self) -> None:
        """End the episode at the current observation, like a time limit. Call :meth:`start_episode` next."""
        if self.current_sequence_length:
            self.reset[(self.write_count - 2) % self.capacity] = True

    def gather_observations(self, slots: Tensor) -> Tensor:
        """Return the frame stacks at ``slots``, of any shape, as the environment returned them."""
        lags = torch.arange(self.spec.frame_stack - 1, -1, -1, device=self.device)
        steps_since_start = self.steps_since_start[slots % self.capacity].unsqueeze(-1)
        rows = (slots.unsqueeze(-1) - torch.minimum(lags, steps_since_start)) % self.capacity
        if self.spec.zero_padding:
            rows = torch.where(lags > steps_since_start, self.capacity, rows)
        return self.frames.index_select(0, rows.flatten()).view(*slots.shape, *self.spec.observation_shape)

    def state_dict(self) -> dict[str, Any]:
        row_count = min(self.write_count, self.capacity)
        values = {name: detach_storage(getattr(self, name)[:row_count]) for name in COLUMNS}
        values["initial_priority"] = self.initial_priority.cpu()
        values |= {name: getattr(self, name) for name in COUNTERS}
        return {key: values[name] for name, key in CHECKPOINT_KEYS.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        values = {name: state_dict[key] for name, key in CHECKPOINT_KEYS.items()}
        row_count = len(values["has_transition"])
        for name in COUNTERS:
            setattr(self, name, values[name])
        if row_count > self.capacity:
            self._allocate_columns(row_count)
        # A buffer that wrapped below max_capacity is renumbered from its oldest slot, so that it can grow.
        is_renumbered = row_count < min(self.write_count, self.max_capacity)
        for name in COLUMNS:
            getattr(self, name)[:row_count] = (
                values[name].roll(-self.write_count, 0) if is_renumbered else values[name]
            )
        if is_renumbered:
            self.write_count = row_count
            self.has_transition[: self.spec.frame_stack - 1] = False  # their frame stacks were overwritten
            self.steps_since_start.clamp_(
                max=torch.arange(self.capacity, dtype=self.steps_since_start.dtype, device=self.device)
            )
        self.initial_priority.copy_(values["initial_priority"])
        self.rebuild_index()

    def rebuild_index(self) -> None:
        """Recompute the index columns, after ``COLUMNS`` and ``write_count`` were assigned directly."""
        slots = torch.arange(self.oldest_slot, self.write_count, device=self.device)
        rows = slots % self.capacity
        has_transition = self.has_transition[rows]
        self.slots[rows] = slots
        self.transitions_before[rows] = has_transition.cumsum(0) - has_transition.long()
        self.transition_slots[: int(has_transition.sum())] = slots[has_transition]
        self.device_write_count.fill_(self.write_count)
        for name, staged_rows in self._staging.host_arrays.items():
            staged_rows[:] = getattr(self, name)[(self.write_count - 1) % self.capacity].cpu().numpy()
        self._staging.copy_to_device(non_blocking=False)

    def _allocate_columns(self, capacity: int) -> None:
        spec, self.capacity = self.spec, capacity
        with self.device:
            dtype = torch.uint8 if spec.pixels else torch.float32
            self.frames = torch.empty((capacity + 1, *spec.frame_shape), dtype=dtype)
            self.frames[capacity] = 0  # the row that zero padding points to
            if spec.discrete:
                self.actions = torch.zeros(capacity, dtype=torch.long)
            else:
                self.actions = torch.zeros(capacity, spec.actions, dtype=torch.float32)
            self.rewards = torch.zeros(capacity, dtype=torch.float32)
            self.has_transition = torch.zeros(capacity, dtype=torch.bool)
            self.terminal = torch.zeros(capacity, dtype=torch.bool)
            self.reset = torch.zeros(capacity, dtype=torch.bool)
            self.steps_since_start = torch.zeros(capacity, dtype=torch.int32)
            self.priority = torch.zeros(capacity, dtype=torch.float64)
            self.slots = torch.zeros(capacity, dtype=torch.long)
            self.transitions_before = torch.zeros(capacity, dtype=torch.long)
            self.transition_slots = torch.zeros(capacity, dtype=torch.long)

    def _grow_columns(self) -> None:
        """Grow the capacity by 25%. Every slot keeps its row, because the buffer has not wrapped."""
        row_count = self.capacity
        columns = {name: getattr(self, name) for name in (*COLUMNS, *INDEX_COLUMNS)}
        self._allocate_columns(min(self.max_capacity, row_count + row_count // 4 + STAGED_ROW_COUNT))
        for name, column in columns.items():
            getattr(self, name)[:row_count] = column[:row_count]

    def _stage_observation(self, observation: np.ndarray, steps_since_start: int, first_index: int) -> None:
        """Stage a new slot for ``observation`` in the staged rows from ``first_index`` on."""
        if self.write_count == self.capacity < self.max_capacity:
            self._grow_columns()
        staged = self._staging.host_arrays
        values = {
            "frames": observation[-self.spec.frame_shape[0] :],
            "steps_since_start": steps_since_start,
            "slots": self.write_count,
            "transitions_before": staged["transitions_before"][-1] + staged["has_transition"][-1],
        }
        for name, rows in staged.items():
            rows[first_index:] = values.get(name, 0)
        self.current_sequence_length = steps_since_start
        self.write_count += 1


def detach_storage(rows: Tensor) -> Tensor:
    """Return ``rows`` on the CPU with a storage that covers only this slice.

    ``torch.save`` would otherwise write the entire underlying storage. The round trip through NumPy makes no
    copy of a CPU tensor.
    """
    return torch.from_numpy(rows.cpu().numpy())
