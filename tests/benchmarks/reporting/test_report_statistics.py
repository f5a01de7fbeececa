"""The report's estimates against known values, and the error rate and power of its permutation test."""

from itertools import product
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from benchmarks.config.presets import list_benchmark_tasks
from benchmarks.reporting import notes, score_tables, significance, statistics
from benchmarks.reporting.grouping import build_comparisons
from benchmarks.reporting.records import Record

GAMES = list_benchmark_tasks()["atari"]


def compare_arrays(scores, tasks):
    """Return the comparisons of ``scores`` [method, task, seed]."""
    return build_comparisons(
        [
            Record(
                f"m{method}", tasks[task], str(seed), 100_000, score, "finished", Path("a.csv"), line_number=2
            )
            for (method, task, seed), score in np.ndenumerate(scores)
        ]
    )


def test_aggregates_have_their_defined_values():
    aggregates = statistics.compute_aggregates(
        [np.array([0.0, 0.2]), np.array([0.4, 3.0]), np.array([0.5, 0.7]), np.array([0.1, 0.3])]
    )
    assert {name: estimate.value for name, estimate in aggregates.items()} == pytest.approx(
        {"median": 0.4, "iqm": 0.35, "mean": 0.65, "optimality_gap": 1 - 3.2 / 8}
    )


def test_the_bootstrap_is_stratified():
    rng = np.random.default_rng(0)
    scores = [100 * task + rng.normal(size=50) for task in range(4)]  # tasks differ far more than seeds do
    value, low, high = statistics.compute_aggregates(scores)["mean"]
    error = np.sqrt(sum(task.var() / 50 for task in scores)) / 4
    assert (value - low, high - value) == pytest.approx((1.96 * error,) * 2, rel=0.1)
    assert statistics.compute_aggregates([np.array([1.0]), np.array([1.0, 2.0])])["mean"] == (
        1.25,
        None,
        None,
    )


@pytest.mark.parametrize("sizes", [(9, 14, 20), (9, 120, 150)])
def test_improvement_and_profiles_agree_with_direct_counts(sizes):
    rng = np.random.default_rng(0)
    first, second = ([rng.integers(8, size=size) + shift for size in sizes] for shift in (1.0, 0.0))

    def compute_probability(first, second):
        return np.mean(
            [
                stats.mannwhitneyu(x, y, axis=-1).statistic / x.shape[-1] / y.shape[-1]
                for x, y in zip(first, second, strict=True)
            ],
            axis=0,
        )

    resampled = compute_probability(
        *([rng.choice(task, (2000, len(task))) for task in side] for side in (first, second))
    )
    value, *interval = statistics.compute_probability_of_improvement(first, second)
    assert value == pytest.approx(compute_probability(first, second))
    assert interval == pytest.approx(np.percentile(resampled, [2.5, 97.5]), abs=0.02)
    thresholds = np.array([0, 3, 3.5, 8])
    expected = np.mean([(task[:, None] > thresholds).mean(0) for task in first], axis=0)
    assert statistics.compute_profile(first, thresholds)[0] == pytest.approx(expected)


def test_large_sample_intervals_match_the_bootstrap(monkeypatch):
    rng = np.random.default_rng(0)
    scores = [rng.lognormal(mean, 0.7, size) for mean, size in [(-1, 150), (-0.5, 300), (0, 40), (1, 200)]]
    thresholds = np.array([0.5, 1, 2])

    def compute_interval_widths():
        _, low, high = np.hstack(
            [
                np.transpose(list(statistics.compute_aggregates(scores).values())),
                statistics.compute_profile(scores, thresholds),
            ]
        )
        return high - low, (high + low) / 2

    widths, centers = compute_interval_widths()
    monkeypatch.setattr(statistics, "MAX_RESAMPLED_RUNS", 1000)
    expected_widths, expected_centers = compute_interval_widths()
    assert widths == pytest.approx(expected_widths, rel=0.1)
    assert np.all(np.abs(centers - expected_centers) < 0.1 * expected_widths)


def test_iqm_curve_matches_the_aggregates_at_each_point():
    rng = np.random.default_rng(0)
    curves = [rng.lognormal(task, size=(run_count, 3)) for task, run_count in enumerate([9, 14, 20])]
    for index, (value, low, high) in enumerate(statistics.compute_iqm_curve(curves).T):
        expected = statistics.compute_aggregates([runs[:, index] for runs in curves])["iqm"]
        assert value == pytest.approx(expected.value)
        assert (low, high) == pytest.approx(expected[1:], abs=0.06 * (high - low))
    assert np.isnan(statistics.compute_iqm_curve([curves[0][:1], curves[1]])[1:]).all()


@pytest.mark.parametrize("sizes", [(2, 2), (5, 5), (3, 7), (7, 3), (12, 12), (80, 120)])
def test_p_value_on_one_task_matches_scipy(sizes):
    rng = np.random.default_rng(0)
    first, second = (rng.normal(size=size).round(1) for size in sizes)
    first += round(3 / sizes[0] ** 0.5, 1)
    expected = stats.permutation_test(
        np.split(stats.rankdata([*first, *second]), [len(first)]),
        lambda x, y, axis: np.abs(x.mean(axis) - y.mean(axis)),
        alternative="greater",
        rng=rng,
    ).pvalue
    p_value = significance.compute_p_value([first], [second])
    if sum(sizes) <= 10:
        assert p_value == pytest.approx(expected)
    else:  # both are sampled, and ours is an upper confidence bound
        assert p_value == pytest.approx(expected, abs=6 * (max(expected, 0.001) / 5000) ** 0.5)
    assert significance.compute_p_value([second], [first]) == 1


@pytest.mark.parametrize("task_count", [8, 26])
def test_one_seed_per_task_gives_the_sign_test(task_count):
    """The tasks' scales differ by orders of magnitude, so this fails without stratification."""
    second = [np.array([10.0**task]) for task in range(task_count)]
    win_count = task_count * 3 // 4
    first = [runs * (1.01 if task < win_count else 0.5) for task, runs in enumerate(second)]
    expected = stats.binomtest(win_count, task_count).pvalue
    assert expected - 1e-12 <= significance.compute_p_value(first, second) <= expected + 0.01


def test_holm_correction_counts_untested_pairs():
    assert significance.adjust_p_values([0.03, 0.01, 0.011], 3) == pytest.approx([0.03, 0.03, 0.03])
    assert significance.adjust_p_values([0.3, 0.01], 10) == pytest.approx([1, 0.1])


@pytest.mark.parametrize(("seed_count", "task_count"), [(2, 1), (3, 1), (5, 1), (2, 4), (3, 2)])
def test_exact_false_positive_rate_is_at_most_the_significance_level(seed_count, task_count):
    """Enumerate every ranking of two methods with equal continuous distributions."""
    ranks = np.arange(2.0 * seed_count)
    masks = [np.array(mask) for mask in product([False, True], repeat=len(ranks)) if sum(mask) == seed_count]
    p_values = np.array(
        [
            significance.compute_p_value(
                [ranks[mask] for mask in ranking], [ranks[~mask] for mask in ranking]
            )
            for ranking in product(masks, repeat=task_count)
        ]
    )
    # By symmetry, the second method wins as often as the first.
    assert 2 * np.mean(p_values <= 0.05) <= 0.05
    assert p_values.min() == pytest.approx(2 / len(p_values))


@pytest.mark.slow
@pytest.mark.parametrize("seed_count", [2, 3, 5])
@pytest.mark.parametrize(
    ("method_count", "tasks"),
    [(2, ["hopper"]), (2, ["hopper", "ant", "walker2d"]), (2, GAMES), (4, GAMES[:6])],
    ids=["one_task", "three_sections", "26_games", "six_pairs"],
)
def test_simulated_false_positive_rate_of_a_report(method_count, tasks, seed_count, monkeypatch):
    monkeypatch.setattr(statistics, "_has_intervals", lambda scores: False)  # the test does not use them
    rng, trial_count, false_positive_count = np.random.default_rng(seed_count), 2000, 0
    for _ in range(trial_count):
        scores = rng.lognormal(size=(method_count, len(tasks), seed_count))
        scores[:, 1::3] = scores[:, 1::3].round()  # some games have many ties
        comparisons = compare_arrays(scores, tasks)
        false_positive_count += any(
            section.is_significantly_better(pair) for section in comparisons for pair in section.pairs
        )
    print(f"false positive rate: {false_positive_count / trial_count:.2%}")
    assert false_positive_count <= stats.binom.ppf(0.99, trial_count, 0.05)


def test_two_seeds_on_one_task_are_never_significant():
    [comparison] = compare_arrays(np.array([[[901.0, 902]], [[1, 2]]]), ["ant"])
    assert list(map(str, score_tables.make_pairs_table(comparison).rows[0][3:])) == ["0.3333", "no"]
    assert "too few seeds" in "".join(notes.collect_warnings(comparison))


def test_half_a_standard_deviation_is_significant_with_five_seeds_on_26_games():
    scores = np.random.default_rng(0).normal(size=(2, 26, 5)) + np.array([0, 0.5])[:, None, None]
    [comparison] = compare_arrays(scores, GAMES)
    assert comparison.is_significantly_better(("m1", "m0"))


def test_correction_covers_all_sections_of_a_report():
    scores, p_value = np.array([[[5.0, 6, 7, 8]], [[1, 2, 3, 4]]]), 2 / 70
    assert compare_arrays(scores, ["ant"])[0].p_values == pytest.approx({("m0", "m1"): p_value})
    *comparisons, aggregate = compare_arrays(scores.repeat(2, axis=1), ["ant", "hopper"])
    assert len(comparisons) == 2 and not aggregate.p_values
    for comparison in comparisons:
        assert comparison.p_values == pytest.approx({("m0", "m1"): 2 * p_value})
        assert not comparison.is_significantly_better(("m0", "m1"))


def test_many_methods_are_tested_against_the_best_and_corrected_for_all_pairs():
    [comparison] = compare_arrays(np.arange(21 * 9.0).reshape(21, 1, 9), ["ant"])
    assert comparison.pairs == [("m20", f"m{index}") for index in reversed(range(20))]
    assert comparison.report_pair_count == 210
    assert comparison.p_values["m20", "m0"] >= 210 * 2 / 48_620
