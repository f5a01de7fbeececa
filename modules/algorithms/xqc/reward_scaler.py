"""The scale by which XQC divides rewards, so that returns fit the critics' support."""

import torch
from torch import Tensor, nn

from datamodules.replay.buffer import ReplayBuffer
from datamodules.replay.samplers import Sampler


class RewardScaler(nn.Module):
    """Tracks the standard deviation σ_G of the running return G ← γ(1 − e)·G + r, by Welford's algorithm.

    e is 1 if the step with reward r ends its episode in any way, and γ is ``discount``.
    """

    running_return: Tensor
    step_count: Tensor
    mean: Tensor
    squared_deviation_sum: Tensor
    recorded_slot: Tensor

    def __init__(self, discount: float) -> None:
        super().__init__()
        self.discount = discount
        for name in "running_return", "step_count", "mean", "squared_deviation_sum":
            self.register_buffer(name, torch.zeros(1, dtype=torch.float64))
        self.register_buffer("recorded_slot", torch.tensor([-1]))

    def record_newest_transition(self, replay_buffer: ReplayBuffer) -> None:
        """Add the newest transition of ``replay_buffer`` to the statistics, without a host read.

        No transition counts twice, so a step that stored none, after a physics error, changes nothing.
        """
        slot = Sampler(replay_buffer).find_starts(torch.ones_like(self.mean))
        row = slot % replay_buffer.capacity
        is_new = (slot != self.recorded_slot) & replay_buffer.has_transition[row]
        self.recorded_slot.copy_(slot.where(is_new, self.recorded_slot))

        continues = ~(replay_buffer.terminal[row] | replay_buffer.reset[row])
        running_return = self.discount * self.running_return * continues + replay_buffer.rewards[row]
        self.running_return.copy_(running_return.where(is_new, self.running_return))
        deviation = (running_return - self.mean) * is_new
        self.step_count.add_(is_new)
        self.mean.add_(deviation / self.step_count.clamp(min=1))
        self.squared_deviation_sum.add_(deviation * (running_return - self.mean))

    def compute_scale(self) -> Tensor:
        """Return σ_G, the population standard deviation of all G so far plus 1e-8, as a scalar."""
        return (self.squared_deviation_sum / self.step_count.clamp(min=1)).sqrt().squeeze() + 1e-8
