"""A refit's bootstrap, minibatches and early stopping."""

import pytest
import torch

from modules.algorithms.dhmbpo import ModelSettings
from modules.algorithms.dhmbpo.model import ModelBatch
from modules.algorithms.dhmbpo.model_training import ModelTrainer, sample_bootstrap, train_with_early_stopping


def train_with_z_scores(z_scores, max_iterations):
    """Return the iteration count, and the index of the iteration whose weights were restored."""
    model, iterations = torch.nn.Linear(1, 1), enumerate(z_scores, 1)
    torch.nn.init.zeros_(model.bias)
    best_scores = [torch.zeros(2)]

    def run_iteration():
        index, z_score = next(iterations)
        torch.nn.init.constant_(model.bias, index)
        scores = best_scores[-1] + z_score + torch.tensor([-1, 1])  # the standard error is 1
        if z_score < -1.2816:
            best_scores.append(scores)
        return scores

    score, iteration_count = train_with_early_stopping(
        model, best_scores[0], run_iteration, 2, max_iterations
    )
    assert score == best_scores[-1].mean()
    return iteration_count, model.bias.item()


@pytest.mark.parametrize(
    ("z_scores", "max_iterations", "expected"),
    [
        ([-4, -0.8, 1, 1, -0.1, 1, 1, 1, -4], 100, (8, 1)),
        ([-4, -1.3, -1.27, -4], 3, (3, 2)),
        ([1, float("nan"), 1, -4], 100, (3, 0)),
    ],
)
def test_early_stopping_restores_the_last_significant_improvement(z_scores, max_iterations, expected):
    assert train_with_z_scores(z_scores, max_iterations) == expected


def test_iteration_limits_on_hopper_match_the_authors():
    limits = [ModelSettings().get_iteration_limits(11, is_first_refit) for is_first_refit in (True, False)]
    assert limits == [(621, 3106), (124, 621)]


def test_bootstrap_depends_only_on_the_seed_and_the_slot():
    flags, weights = sample_bootstrap(torch.arange(20_000), 4, seed=1)
    slots = torch.arange(5000, 13_000, 3)
    torch.testing.assert_close(
        sample_bootstrap(slots, 4, seed=1), (flags[slots], weights[slots]), rtol=0, atol=0
    )
    assert not sample_bootstrap(slots, 4, seed=2)[1].equal(weights[slots])
    assert flags.double().mean() == pytest.approx(0.2, abs=0.01)
    assert [weights.mean(), weights.var()] == pytest.approx([1, 1], abs=0.04)


def run_iterations(is_validation, batch_size, iteration_count):
    """Return the row indices of each minibatch, and those of the validation rows."""
    rows, minibatches = torch.arange(len(is_validation)), []

    def score_rows(batch):
        assert len(batch.states) == batch_size
        return batch.states

    trainer = ModelTrainer(
        ModelBatch(rows, rows, rows, rows),
        is_validation,
        batch_size,
        lambda batch: minibatches.append(batch.states.tolist()),
        score_rows,
        torch.Generator().manual_seed(0),
    )
    scores = [trainer.run_iteration().tolist() for _ in range(iteration_count)]
    assert scores == scores[:1] * iteration_count
    return minibatches, scores[0]


def test_minibatches_continue_across_iterations_and_exclude_validation_rows():
    minibatches, validation_rows = run_iterations(torch.arange(100) >= 42, batch_size=4, iteration_count=2)
    assert [len(rows) for rows in minibatches] == [4] * 12
    assert len({row for rows in minibatches[:10] for row in rows}) == 40
    assert max(map(max, minibatches)) < 42 <= min(validation_rows)
    assert len(set(validation_rows)) == len(validation_rows) == 6 * 4


def test_small_dataset_trains_on_one_minibatch_and_scores_each_row_once():
    minibatches, validation_rows = run_iterations(torch.arange(8) >= 5, batch_size=16, iteration_count=1)
    assert ([sorted(rows) for rows in minibatches], sorted(validation_rows)) == ([[0, 1, 2, 3, 4]], [5, 6, 7])
