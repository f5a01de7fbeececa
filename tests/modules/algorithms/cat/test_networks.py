"""Known answers for CAT's rewards, losses, statistics and diversity ratio."""

import math

import pytest
import torch
from torch.nn.utils import parameters_to_vector

from modules.algorithms.cat.networks import Corrector, Discriminator, RunningNormalizer
from modules.algorithms.trpo import TRPO, NormalPolicy
from modules.world.analysis import (
    compute_mean_dtw_distance,
    compute_standardized_diversity_ratio,
    standardize_series,
)


def set_constant_logit(discriminator, logit):
    torch.nn.init.zeros_(discriminator.mlp[-1].weight)
    torch.nn.init.constant_(discriminator.mlp[-1].bias, logit)


def make_series(*values):
    return torch.tensor(values, dtype=torch.float64).view(len(values), -1)


def test_corrector_reward_has_the_mean_squared_correction():
    corrector = Corrector(3, 2, 8, initial_std=1.0, action_penalty=0.1).double()
    set_constant_logit(corrector.discriminator, 0)
    observations, actions = make_series([-0.5, 0.2, 7, 8, 9]), make_series([0.5, 0.2])
    assert corrector.compute_rewards(observations, actions).item() == pytest.approx(0.6431, abs=5e-5)
    assert corrector.make_pairs(observations, actions).tolist() == [[7, 8, 9, 0.5, 0.2]]


def test_discriminator_loss_and_reward_at_a_constant_logit():
    discriminator, pairs = Discriminator(2, 8).double(), torch.randn(5, 2).double()
    set_constant_logit(discriminator, math.log(3))
    entropy = -0.75 * math.log(0.75) - 0.25 * math.log(0.25)
    expected_loss = -math.log(0.75) - math.log(0.25) - 0.001 * entropy
    assert discriminator.compute_loss(pairs, pairs[:2], 0.001).item() == pytest.approx(expected_loss)
    assert discriminator.compute_rewards(pairs[0]).item() == pytest.approx(math.log(4))


def test_running_statistics_equal_those_of_all_rows():
    rows, normalizer = 5 + 3 * torch.randn(50, 3).double(), RunningNormalizer(3).double()
    rows[:, 2] = 4
    for chunk in rows.split([1, 30, 19]):
        normalizer.update_statistics(chunk)
    expected = (rows - rows.mean(0)) / rows.std(0, correction=0)
    torch.testing.assert_close(normalizer(rows), expected.nan_to_num(0))


def test_subsampled_fisher_matrix_gives_a_similar_step():
    states, actions, steps = torch.randn(2000, 3), torch.randn(2000, 1), []
    for stride in 1, 5:
        torch.manual_seed(0)
        policy = NormalPolicy(3, 8, 1)
        initial_weights = parameters_to_vector(policy.parameters())
        kl = TRPO().step(policy, states, actions, actions[:, 0] * states[:, 0], fisher_stride=stride)
        assert 0.005 < kl <= 0.015
        steps.append(parameters_to_vector(policy.parameters()) - initial_weights)
    assert torch.cosine_similarity(*steps, dim=0) > 0.95 and not torch.equal(*steps)


def test_dtw_distance_sums_euclidean_distances():
    rising, falling = make_series(0, 1, 2), make_series(2, 1, 0)
    assert compute_mean_dtw_distance([rising, make_series(0, 0, 1, 2, 2)]) == 0
    assert compute_mean_dtw_distance([rising, falling]) == 4
    standardized = [standardize_series(series) for series in (rising, falling)]
    assert compute_mean_dtw_distance(standardized).item() == pytest.approx(4.8990, abs=5e-5)
    assert compute_mean_dtw_distance([make_series([0, 0]), make_series([3, 4], [6, 8], [0, 0])]) == 15


def test_diversity_ratio_ignores_scale_and_shift():
    experts = [torch.randn(length, 2).double() for length in (8, 10, 12)]
    generated = [(index + 2) * states - 7 for index, states in enumerate(experts)]
    assert compute_standardized_diversity_ratio(generated, experts) == pytest.approx(1)
    with pytest.raises(ValueError, match="needs two trajectories"):
        compute_standardized_diversity_ratio(generated[:1], experts)
    with pytest.raises(ValueError, match="experts is 0"):
        compute_standardized_diversity_ratio(generated, [experts[0]] * 2)
