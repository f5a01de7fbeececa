"""Generalized advantage estimation (Schulman et al., arXiv 1506.02438)."""

from torch import Tensor


def compute_gae(
    rewards: Tensor, values: Tensor, not_done: Tensor, discount: float, gae_lambda: float
) -> Tensor:
    """Return generalized advantage estimates, [T, N], from ``values``, [T + 1, N].

    ``not_done`` is false at terminal steps.
    """
    advantages = rewards + discount * values[1:] * not_done - values[:-1]  # TD errors, accumulated in place
    rows, factors = advantages.unbind(), (discount * gae_lambda * not_done.to(advantages.dtype)).unbind()
    for step in reversed(range(len(rows) - 1)):
        rows[step].addcmul_(factors[step], rows[step + 1])
    return advantages
