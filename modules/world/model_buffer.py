"""The buffer of model transitions, and its packed row format."""

from typing import Any

import torch
from torch import Tensor, nn

from datamodules.replay.batches import TransitionBatch
from datamodules.replay.buffer import detach_storage


def pack_transitions(transitions: TransitionBatch) -> Tensor:
    """Concatenate the fields of each transition into one row: [..., 2·O + A + 2]."""
    states, actions, rewards, discounts, next_states = transitions
    return torch.cat([states, actions, rewards[..., None], discounts[..., None], next_states], dim=-1)


def unpack_transitions(rows: Tensor, state_dim: int) -> TransitionBatch:
    """Invert :func:`pack_transitions`. The fields are views of ``rows``."""
    boundaries = [state_dim, -state_dim - 2, -state_dim - 1, -state_dim]
    states, actions, rewards, discounts, next_states = rows.tensor_split(boundaries, -1)
    return TransitionBatch(states, actions, rewards.squeeze(-1), discounts.squeeze(-1), next_states)


class ModelBuffer(nn.Module):
    """A ring buffer of finite packed transitions, which is part of the agent's ``state_dict``."""

    rows: Tensor
    device_length: Tensor
    write_count: int
    host_only_attributes = ("write_count",)
    unsnapshotted_attributes = ("rows",)

    def __init__(self, row_size: int) -> None:
        super().__init__()
        self.register_buffer("rows", torch.empty(0, row_size), persistent=False)
        self.register_buffer("device_length", torch.tensor(0), persistent=False)
        self._set_write_count(0)

    def __len__(self) -> int:
        return min(self.write_count, len(self.rows))

    def add_rows(self, rows: Tensor) -> int:
        """Append the finite ones of ``rows``. Return the number of dropped rows."""
        is_finite = rows.sum(-1).isfinite()
        if dropped_count := int((~is_finite).sum()):
            rows = rows[is_finite]
        self._write_rows(rows)
        return dropped_count

    def set_capacity(self, capacity: int) -> None:
        """Reallocate to ``capacity`` rows, and keep the most recent rows that fit, in order."""
        if capacity != len(self.rows):
            write_index = self.write_count % max(1, len(self.rows))
            newer_rows, older_rows = self.rows[: len(self)].tensor_split([write_index])
            self.rows, self.write_count = self.rows.new_empty(capacity, self.rows.shape[1]), 0
            self._write_rows(older_rows)
            self._write_rows(newer_rows)

    def keep_newest(self, row_count: int) -> None:
        """Discard all but the ``row_count`` most recent rows, without reallocating ``rows``."""
        if row_count < len(self):
            positions = torch.arange(self.write_count - row_count, self.write_count, device=self.rows.device)
            newest_rows, self.write_count = self.rows[positions % len(self.rows)], 0
            self._write_rows(newest_rows)

    def sample(self, shape: tuple[int, ...], rng: torch.Generator) -> Tensor:
        """Sample rows uniformly with replacement: [*shape, row_size]."""
        quantiles = torch.rand(shape, generator=rng, device=rng.device, dtype=torch.float64)
        return self.rows[(quantiles * self.device_length).long()]

    def get_extra_state(self) -> dict[str, Any]:
        return {
            "rows": detach_storage(self.rows[: len(self)]),
            "capacity": len(self.rows),
            "count": self.write_count,
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.rows = state["rows"].new_empty(state["capacity"], self.rows.shape[1], device=self.rows.device)
        self.rows[: len(state["rows"])] = state["rows"]
        self._set_write_count(state["count"])

    def _write_rows(self, rows: Tensor) -> None:
        write_count = self.write_count
        while len(rows) and len(self.rows):
            destination = self.rows[write_count % len(self.rows) :][: len(rows)]
            destination.copy_(rows[: len(destination)])
            write_count, rows = write_count + len(destination), rows[len(destination) :]
        self._set_write_count(write_count)

    def _set_write_count(self, write_count: int) -> None:
        # A captured step reads is_empty and device_length, since write_count changes at every refit.
        self.write_count = write_count
        self.is_empty = not len(self)
        self.device_length.fill_(len(self))
