"""The aggregate over MuJoCo tasks."""

import pytest

from benchmarks.reporting import notes, score_tables
from tests.helpers.report_inputs import read_comparisons, write_run, write_scores

SCORES = {
    ("a", "hopper"): [3000, 2000],
    ("b", "hopper"): [1000, 1500],
    ("a", "pendulum"): [-150, -200],
    ("b", "pendulum"): [-250, -350],
}


def test_scores_are_normalized_by_the_pooled_range_and_the_caption_states_it(tmp_path):
    *_, aggregate = read_comparisons(write_scores(tmp_path, SCORES))
    assert aggregate.score_ranges == {"hopper": (1000, 3000), "pendulum": (-350, -150)}
    means = {method: estimates["mean"].value for method, estimates in aggregate.aggregates.items()}
    assert means == pytest.approx({"a": 0.8125, "b": 0.1875})
    tables = {table.name: table for table in score_tables.make_score_tables(aggregate)}
    assert list(tables) == ["mujoco-scores", "mujoco-normalization", "mujoco-aggregates"]
    assert "not comparable between reports" in tables["mujoco-aggregates"].caption


def test_user_supplied_ranges_replace_the_computed_ones(tmp_path):
    path = write_scores(tmp_path, SCORES)
    *_, aggregate = read_comparisons(path, score_ranges={"hopper": (0, 4000)})
    assert aggregate.score_ranges == {"hopper": (0, 4000), "pendulum": (-350, -150)}
    assert "user-supplied for hopper" in notes.describe_protocol(aggregate)


def test_a_task_without_a_range_is_omitted_with_a_warning(tmp_path):
    path = write_scores(
        tmp_path, SCORES | {("a", "ant"): [1, 2], ("a", "walker2d"): [7], ("b", "walker2d"): [7]}
    )
    *_, aggregate = read_comparisons(path)
    assert "no normalization range: ant, walker2d." in "".join(notes.collect_warnings(aggregate))
    assert "mujoco" not in [comparison.name for comparison in read_comparisons(path, methods=["a"])]


def test_each_task_contributes_one_budget_and_its_lowest_evaluation(tmp_path):
    for method, score in [("a", 900), ("b", 500)]:
        write_run(tmp_path / "short", method, 1, score / 2, task="hopper")
        for task in ("hopper", "ant"):
            write_run(tmp_path / "long", method, 1, score, 200_000, task=task)
    write_run(tmp_path / "longest", "a", 1, 5000, 300_000, task="hopper")
    *_, aggregate = read_comparisons(tmp_path)
    assert aggregate.score_ranges == {"ant": (50, 900), "hopper": (50, 900)}
