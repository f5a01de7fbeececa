"""SLBO's dynamics model: one deterministic network, trained with a multi-step prediction loss."""

import torch
from torch import Tensor, nn

from datamodules.replay.batches import TransitionBatch
from modules.networks.mlp import make_mlp
from modules.world.normalizer import Normalizer


class DeterministicModel(nn.Module):
    """Predicts the reward and the next state from a state and an action.

    Attributes:
        states: The normalizer of states.
        outcomes: The normalizer of the targets (r, s′ − s).
    """

    def __init__(self, state_dim: int, action_dim: int, hidden_dim: int) -> None:
        super().__init__()
        self.states, self.outcomes = Normalizer(state_dim), Normalizer(1 + state_dim)
        self.mlp = make_mlp((state_dim + action_dim, hidden_dim, hidden_dim, 1 + state_dim), _init_near_zero_)

    def fit_normalizers(self, transitions: TransitionBatch) -> None:
        self.states.fit_statistics(transitions.observation)
        self.outcomes.fit_statistics(transitions.get_model_targets())

    def forward(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        inputs = torch.cat([self.states(states), actions.clamp(-1, 1)], -1)
        outputs = self.outcomes.undo_normalization(self.mlp(inputs))
        rewards, next_states = outputs[..., 0], states + outputs[..., 1:]
        return rewards, self.states.undo_normalization(self.states(next_states).clamp(-100, 100))

    def compute_loss(self, sequences: TransitionBatch) -> Tensor:
        """Return the mean L2 norm, not squared, of the normalized errors along ``sequences``, [K, B, ...]."""
        states, errors = sequences.observation[0], []
        for actions, targets in zip(sequences.action, sequences.get_model_targets(), strict=True):
            rewards, next_states = self(states, actions)
            errors.append((torch.column_stack([rewards, next_states - states]) - targets) / self.outcomes.std)
            states = next_states
        return torch.stack(errors).norm(dim=-1).mean() / len(self.outcomes.std) ** 0.5


def _init_near_zero_(layer: nn.Linear) -> nn.Linear:
    nn.init.normal_(layer.weight, std=1e-5)
    nn.init.zeros_(layer.bias)
    return layer
