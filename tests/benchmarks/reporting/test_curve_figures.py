"""The aggregate IQM learning curve and the loss curves."""

import pytest

from benchmarks.reporting.curve_figures import compute_iqm_curve, render_curve_figures
from tests.helpers.report_inputs import read_comparisons, write_run, write_scores


def test_the_iqm_curve_ends_at_the_tabulated_iqm_and_ignores_failed_runs(tmp_path):
    for seed in range(1, 5):
        for task, score in [("cheetah-run", 100 * seed), ("walker-walk", 60 * seed**2)]:
            write_run(tmp_path, "spr", seed, score, task=task)
    write_run(tmp_path, "spr", 9, 9e9, status="failed")
    path = write_scores(tmp_path, {("other", "cheetah-run"): [1], ("other", "walker-walk"): [2]})
    [comparison] = read_comparisons(tmp_path, path)
    curve = compute_iqm_curve(comparison, "spr", "eval/return")
    assert curve["value"].to_dict() == pytest.approx(
        {0: 0.001, 100_000: comparison.aggregates["spr"]["iqm"].value}
    )
    assert curve["low"].iloc[-1] < curve["value"].iloc[-1] < curve["high"].iloc[-1]
    assert compute_iqm_curve(comparison, "other", "eval/return") is None


def test_tasks_with_different_budgets_are_aligned_by_fraction(tmp_path):
    for task, steps in [("hopper", 100_000), ("walker2d", 200_000)]:
        write_run(tmp_path, "mine", 1, 50, steps, task=task)
    *_, aggregate = read_comparisons(tmp_path, score_ranges={"hopper": (0, 100), "walker2d": (0, 100)})
    curve = compute_iqm_curve(aggregate, "mine", "eval/return")
    assert curve["value"].to_dict() == pytest.approx({0: 0.01, 0.5: 0.03, 1: 0.5})
    assert [figure.name for figure in render_curve_figures(aggregate, {"mine": "black"})] == [
        "mujoco-iqm-curve"
    ]


def test_each_logged_loss_has_a_panel(tmp_path):
    columns = {"a": "loss/critic,loss/empty", "b": "loss/cycle,loss/empty"}
    for method, names in columns.items():
        path = write_run(tmp_path, method, 1, 5).path / "metrics.csv"
        path.write_text(f"env_steps,wall_seconds,{names}\n10,1,,\n20,2,0.5,\n30,3,-0.25,\n")
    [figure] = render_curve_figures(*read_comparisons(tmp_path), {"a": "red", "b": "blue"})
    assert figure.name == "dmc100k-losses"
    assert b"loss/critic" in figure.svg and b"loss/cycle" in figure.svg and b"loss/empty" not in figure.svg
