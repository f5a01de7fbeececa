"""An ensemble's refit: bootstrap sampling, early stopping and elite selection."""

import operator
from collections.abc import Callable
from itertools import count

import torch
from torch import Tensor

from datamodules.replay.batches import TransitionBatch
from datamodules.runtime.profiling import time_phase
from modules.world.ensemble import MAX_HOLDOUT_SIZE, Ensemble, ModelTrainingBatch

MINIBATCHES_PER_CALL = 16
"""The minibatches in one accelerated call, and so in one graph. A pass's length differs at every refit."""


@time_phase("refits")
def fit_ensemble(
    ensemble: Ensemble,
    transitions: TransitionBatch,
    optimizer: torch.optim.Optimizer,
    rng: torch.Generator,
    run_accelerated: Callable[..., None] = operator.call,
) -> tuple[Tensor, int]:
    """Train ``ensemble`` on ``transitions``, and select its elites.

    If the holdout is empty, the last weights are kept and the errors are measured on training data.

    Returns:
        The elites' mean squared error, and the number of updates.
    """
    settings, dataset = ensemble.settings, ensemble.make_training_batch(transitions)
    permutation = torch.randperm(len(dataset.inputs), generator=rng, device=rng.device)
    holdout_size = settings.get_holdout_size(len(permutation))
    training_set = dataset.select_rows(permutation[holdout_size:])
    validation_set = dataset.select_rows(permutation[: holdout_size or MAX_HOLDOUT_SIZE])
    ensemble.normaliser.fit_statistics(training_set.inputs)

    row_count = len(training_set.inputs)
    bootstrap = torch.randint(row_count, (settings.members, row_count), generator=rng, device=rng.device)
    best_weights, update_count, passes_without_improvement = _BestWeights(ensemble), 0, 0
    for pass_count in count(1):
        row_limit = settings.max_updates and (settings.max_updates - update_count) * settings.batch_size
        indices = bootstrap[:, :row_limit]
        update_count += _run_pass(ensemble, training_set, indices, optimizer, run_accelerated)
        if holdout_size or not settings.max_passes:
            has_improved = best_weights.save_improved(ensemble.compute_member_errors(validation_set))
            passes_without_improvement = 0 if has_improved else passes_without_improvement + 1
        if (
            passes_without_improvement == settings.patience
            or pass_count == settings.max_passes
            or update_count == settings.max_updates
        ):
            break
        member_permutations = torch.rand(bootstrap.shape, generator=rng, device=rng.device).argsort(1)
        bootstrap = bootstrap.gather(1, member_permutations)

    if holdout_size:
        best_weights.restore_weights()
    errors, elites = ensemble.compute_member_errors(validation_set).topk(settings.elites, largest=False)
    ensemble.elites.copy_(elites)
    ensemble.mark_fitted()
    return errors.mean(), update_count


def _run_pass(
    ensemble: Ensemble,
    training_set: ModelTrainingBatch,
    indices: Tensor,
    optimizer: torch.optim.Optimizer,
    run_accelerated: Callable[..., None],
) -> int:
    """Train each member on its row of ``indices``, [members, N]. Return the number of updates."""
    batch_size = ensemble.settings.batch_size
    batch_count, remainder = divmod(indices.shape[1], batch_size)
    full_indices, remainder_indices = indices.tensor_split([indices.shape[1] - remainder], dim=1)
    batch_indices = full_indices.unflatten(1, (batch_count, batch_size)).transpose(0, 1).contiguous()
    group_count, single_count = divmod(batch_count, MINIBATCHES_PER_CALL)
    for group_indices in batch_indices.split([MINIBATCHES_PER_CALL] * group_count + [1] * single_count):
        run_accelerated(ensemble.run_updates, training_set.select_rows(group_indices), optimizer)
    if remainder:  # its size differs at each refit, so it is neither compiled nor captured
        ensemble.update(training_set.select_rows(remainder_indices), optimizer)
    return batch_count + bool(remainder)


class _BestWeights:
    """A copy of each member's weights from the last pass in which its holdout error fell by more than 1%."""

    def __init__(self, ensemble: Ensemble) -> None:
        self.weights = [parameter.detach() for parameter in ensemble.layers.parameters()]
        self.saved_weights = [weight.clone() for weight in self.weights]
        self.errors = torch.full_like(self.weights[0][:, 0, 0], torch.inf)

    def save_improved(self, errors: Tensor) -> bool:
        """Save the members whose entry of ``errors`` has improved. Return whether there is any."""
        has_improved = errors < 0.99 * self.errors
        self.errors = errors.where(has_improved, self.errors)
        for saved_weight, weight in zip(self.saved_weights, self.weights, strict=True):
            torch.where(has_improved[:, None, None], weight, saved_weight, out=saved_weight)
        return bool(has_improved.any())

    def restore_weights(self) -> None:
        for saved_weight, weight in zip(self.saved_weights, self.weights, strict=True):
            weight.copy_(saved_weight)
