"""Sampling, scoring and pruning, on trials with given evaluations."""

import pytest

from benchmarks.config.suite import Suite
from benchmarks.tuning.scoring import Scorer
from benchmarks.tuning.search import Search, SearchOptions
from benchmarks.tuning.space import Range
from benchmarks.tuning.study import find_pruning_step, sample_parameters
from benchmarks.tuning.trial import Trial


def make_search(space, tasks=("a",), **options):
    suite = Suite([{"task": task} for task in tasks], [1, 2], None, 1, None, False)
    return Search(suite, space, SearchOptions(**options))


def simulate_search(search, compute_return):
    trials = []
    for number in range(search.trial_count):
        parameters = sample_parameters(search, trials, number)
        trials.append(Trial(number, parameters, "finished", {("a", 1): {100: compute_return(parameters)}}))
    return [trial.parameters for trial in trials]


def test_sampler_is_seeded_and_concentrates_at_the_optimum():
    def sample_points(seed):
        search = make_search({"x": Range(0.0, 10.0)}, trials=40, seed=seed)
        return [point["x"] for point in simulate_search(search, lambda point: -abs(point["x"] - 3))]

    searches = [sample_points(seed) for seed in range(5)]
    assert searches[0] == sample_points(0) != searches[1]
    # A uniform sampler puts 20 of these 100 points in the interval, with a standard deviation of 4.
    assert sum(abs(point - 3) < 1 for points in searches for point in points[20:]) > 20 + 4 * 4


def test_finite_space_is_exhausted_without_a_repeated_point():
    choices = [True, 1, None, [2, 2], {"class_path": "a.B"}]
    search = make_search({"choice": choices, "size": Range(2, 6, step=2)}, random_trials=2)
    points = simulate_search(search, lambda point: point["size"])
    expected_points = [{"choice": choice, "size": size} for choice in choices for size in (2, 4, 6)]
    assert sorted(map(repr, points)) == sorted(map(repr, expected_points))


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e4, -7e5)])
def test_score_is_independent_of_each_task_reward_scale(scale, offset):
    trials = [
        Trial(0, {}, "finished", {("a", 1): {9: a}, ("b", 1): {9: scale * b + offset}, ("tied", 1): {9: 0.1}})
        for a, b in [(0, 2), (2, 1), (1, 0)]
    ]
    scores = list(map(Scorer(trials).compute_final_score, trials))
    assert scores == pytest.approx([0, 1.5**0.5 / 3, -(1.5**0.5) / 3])


@pytest.mark.parametrize(
    ("curves", "options", "expected_step"),
    [
        ({1: {50: 1}}, {}, 50),
        ({1: {50: 3}}, {}, None),
        ({1: {50: 3}}, {"prune_percentile": 90}, 50),
        ({2: {50: 3}}, {}, 50),  # seed 2 of the finished trials is better by 100
        ({1: {50: 1, 100: 1}, 2: {50: 110}}, {}, None),
        ({1: {50: 1, 100: 1}, 2: {50: 101}}, {}, 50),
        ({1: {50: 1, 100: 1}, 2: {50: 1, 100: 1}}, {}, None),
        ({1: {50: 1}}, {"prune": False}, None),
        ({1: {50: 1}}, {"prune_after": 0.6}, None),
        ({1: {50: 1}}, {"prune_min_trials": 6}, None),
    ],
)
def test_trial_is_compared_with_the_same_seeds_of_the_finished_trials(curves, options, expected_step):
    finished_trials = [
        Trial(value, {}, "finished", {("a", 1): {50: value, 100: 9}, ("a", 2): {50: 100 + value, 100: 9}})
        for value in range(5)
    ]
    trial = Trial(5, {}, curves={("a", seed): curve for seed, curve in curves.items()})
    step = find_pruning_step(make_search({}, **options), trial, Scorer(finished_trials), {"a": 100})
    assert step == expected_step
