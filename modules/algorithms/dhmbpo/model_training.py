"""A dynamics model's refit: permanent bootstrap weights, and early stopping by a significance test."""

from collections.abc import Callable, Iterator
from itertools import islice

import torch
from torch import Tensor, nn

from datamodules.runtime.seeding import make_generator
from modules.algorithms.dhmbpo.model import ModelBatch

VALIDATION_PROBABILITY = 0.2
UPDATES_PER_ITERATION = 6
"""The maximum number of minibatches between two validations, and of minibatches in the validation set."""

CRITICAL_Z_SCORE = -1.2816
"""The threshold of a one-sided z-test at the 10% level."""

SLOTS_PER_GENERATOR = 4096


def sample_bootstrap(slots: Tensor, member_count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return validation flags [N] and Exp(1) weights [N, ``member_count``] for the ascending ``slots``.

    A slot's values depend only on ``seed`` and the slot, so they are the same at every refit.
    """
    first_block, last_block = (int(slot) // SLOTS_PER_GENERATOR for slot in (slots[0], slots[-1]))
    generators = (
        make_generator(slots.device, seed, "bootstrap", block) for block in range(first_block, last_block + 1)
    )
    shape = (SLOTS_PER_GENERATOR, 1 + member_count)
    quantiles = torch.cat([torch.rand(shape, generator=rng, device=rng.device) for rng in generators])
    quantiles = quantiles[slots - first_block * SLOTS_PER_GENERATOR]
    return quantiles[:, 0] < VALIDATION_PROBABILITY, -(-quantiles[:, 1:]).log1p()


class ModelTrainer:
    """Runs the iterations of one refit.

    Args:
        dataset: All transitions of the refit.
        is_validation: Whether each row is held out. If a set would have under two rows, both use all rows.
        batch_size: The maximum number of rows in a minibatch.
        update_model: Takes one gradient step on a minibatch.
        score_rows: Returns the validation score of each row of a batch of ``batch_size`` rows.
        rng: The generator for the validation sample and the order of the minibatches.
    """

    def __init__(
        self,
        dataset: ModelBatch,
        is_validation: Tensor,
        batch_size: int,
        update_model: Callable[[ModelBatch], None],
        score_rows: Callable[[ModelBatch], Tensor],
        rng: torch.Generator,
    ) -> None:
        self.update_model, self.score_rows = update_model, score_rows
        indices = torch.randperm(len(is_validation), generator=rng, device=rng.device)
        training_indices, validation_indices = (
            indices[~is_validation[indices]],
            indices[is_validation[indices]],
        )
        if min(len(training_indices), len(validation_indices)) < 2:
            training_indices = validation_indices = indices

        training_batch_size = min(batch_size, len(training_indices))
        self.updates_per_iteration = min(UPDATES_PER_ITERATION, len(training_indices) // training_batch_size)
        self.minibatches = _iterate_minibatches(
            dataset.select_rows(training_indices), training_batch_size, rng
        )

        # Repeated rows fill the last validation batch, so that one compiled graph scores every batch.
        self.validation_count = min(len(validation_indices), UPDATES_PER_ITERATION * training_batch_size)
        positions = torch.arange(
            self.validation_count + -self.validation_count % batch_size, device=rng.device
        )
        padded_indices = validation_indices[positions % self.validation_count]
        self.validation_batches = [dataset.select_rows(chunk) for chunk in padded_indices.split(batch_size)]

    def compute_scores(self) -> Tensor:
        """Return the score of each validation row."""
        return torch.cat([self.score_rows(batch) for batch in self.validation_batches])[
            : self.validation_count
        ]

    def run_iteration(self) -> Tensor:
        """Train on the next ``updates_per_iteration`` minibatches, and return the validation scores."""
        for batch in islice(self.minibatches, self.updates_per_iteration):
            self.update_model(batch)
        return self.compute_scores()


def train_with_early_stopping(
    model: nn.Module,
    initial_scores: Tensor,
    run_iteration: Callable[[], Tensor],
    improvement_timeout: int,
    max_iterations: int,
) -> tuple[Tensor, int]:
    """Train ``model``, and restore the last weights that were significantly better than the previous best.

    Args:
        model: The module whose parameters ``run_iteration`` changes.
        initial_scores: The validation rows' scores before training. Lower is better.
        run_iteration: Trains for one iteration, and returns the new scores.
        improvement_timeout: Training stops after more than this many consecutive iterations whose mean score
            is not below the best.
        max_iterations: The maximum number of iterations.

    Returns:
        The mean score of the restored weights, and the number of iterations.
    """
    weights = [parameter.detach() for parameter in model.parameters()]
    best_weights, best_scores = [weight.clone() for weight in weights], initial_scores
    iteration_count = iterations_without_improvement = 0
    while iteration_count < max_iterations and iterations_without_improvement <= improvement_timeout:
        scores = run_iteration()
        iteration_count += 1
        z_score = _compute_z_score(scores - best_scores)
        if z_score < CRITICAL_Z_SCORE:
            best_weights, best_scores = [weight.clone() for weight in weights], scores
        iterations_without_improvement = 0 if z_score < 0 else iterations_without_improvement + 1
    for weight, best_weight in zip(weights, best_weights, strict=True):
        weight.copy_(best_weight)
    return best_scores.mean(), iteration_count


def _compute_z_score(differences: Tensor) -> float:
    """Return the mean of ``differences`` divided by its standard error. One value gives 0."""
    if len(differences) < 2:
        return 0.0
    return float(len(differences) ** 0.5 * differences.mean() / differences.std())


def _iterate_minibatches(dataset: ModelBatch, batch_size: int, rng: torch.Generator) -> Iterator[ModelBatch]:
    """Yield minibatches without end, and reshuffle when fewer than ``batch_size`` rows remain."""
    row_count = len(dataset.states)
    while True:
        indices = torch.randperm(row_count, generator=rng, device=rng.device)
        for batch_indices in indices[: row_count - row_count % batch_size].split(batch_size):
            yield dataset.select_rows(batch_indices)
