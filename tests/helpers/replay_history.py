"""A replay buffer with random episodes, and a plain list of the same slots as a reference."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from datamodules import EnvSpec
from datamodules.replay.buffer import ReplayBuffer


class ReferenceSlot(NamedTuple):
    """An observation, and the transition from it if there is one."""

    observation: list
    action: int | None = None
    reward: float = 0.0
    terminal: bool = False
    reset: bool = False

    @property
    def is_boundary(self):
        return self.terminal or self.reset


@dataclass
class ReplayHistory:
    """Writes random transitions to ``replay_buffer``, and to the list ``slots`` for reference.

    Each frame is the next value of a counter. The episodes have life losses, terminations and time limits.
    """

    seed: int

    def __post_init__(self):
        self.rng = rng = np.random.default_rng(self.seed)
        self.frame_stack_size, self.zero_padding, self.counter = (
            int(rng.integers(1, 5)),
            bool(rng.integers(2)),
            0,
        )
        spec = EnvSpec(
            (self.frame_stack_size, 1, 1),
            9,
            True,
            frame_stack=self.frame_stack_size,
            zero_padding=self.zero_padding,
        )
        self.replay_buffer, self.slots = ReplayBuffer(spec, capacity=int(rng.integers(24, 60))), []
        self.start_episode()

    def make_observation(self, previous_stack=None):
        self.counter += 1
        previous_stack = previous_stack or [0 if self.zero_padding else self.counter] * self.frame_stack_size
        return [*previous_stack[1:], self.counter]

    def start_episode(self):
        self.slots.append(ReferenceSlot(self.make_observation()))
        self.replay_buffer.start_episode(np.uint8(self.slots[-1].observation)[:, None, None])

    def step(self):
        action, reward = int(self.rng.integers(9)), float(self.rng.integers(-3, 4))
        terminal, reset = (bool(flag) for flag in self.rng.random(2) < 0.06)
        if terminal and self.rng.random() < 0.5:
            reset = True
        observation = self.slots.pop().observation
        next_observation = self.make_observation(None if terminal else observation)
        self.slots.append(ReferenceSlot(observation, action, reward, terminal, reset))
        self.replay_buffer.add_transition(
            action, reward, np.uint8(next_observation)[:, None, None], terminal, reset
        )
        if not (terminal and reset):
            self.slots.append(ReferenceSlot(next_observation))
        if reset:
            self.start_episode()

    def iter_snapshots(self):
        """Yield ``self`` every 13 steps, from before the buffer is full until it has wrapped many times."""
        for step in range(200):
            self.step()
            if step % 13 == 12:
                yield self


def get_valid_starts(sampler):
    return sampler.get_valid_indices().tolist()


def get_frame_values(observations):
    return observations[..., 0, 0].tolist()
