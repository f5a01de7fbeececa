"""Figures of logged metrics: learning curves, losses and model errors."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogFormatter, PercentFormatter

from benchmarks.reporting import statistics
from benchmarks.reporting.comparison import Comparison
from benchmarks.reporting.cross_task import CrossTaskComparison
from benchmarks.reporting.plotting import (
    STEPS_LABEL,
    Panel,
    RenderedFigure,
    plot_interval,
    plot_line,
    plot_mean_and_std,
    render_figure,
)
from benchmarks.reporting.records import Record, group_records

LINE_STYLES = ("-", "--")
RETURN_LABELS = {"eval/return": "Evaluation return", "train/return": "Training return"}
MAX_IQM_POINTS, MAX_LOSS_POINTS = 40, 200


def render_curve_figures(comparison: Comparison, colors: dict[str, str]) -> Iterator[RenderedFigure]:
    """Yield the figures of the metrics that ``comparison``'s runs logged, with ``colors`` by method."""
    runs = [record for record in comparison.records if record.settings and "wall_seconds" in record.metrics]
    if not runs:
        return
    # Atari is evaluated at the end only, so its curves show the training episodes.
    has_evaluations = any(len(_get_logged_values([run], "eval/return")) > 1 for run in runs)
    return_column = "eval/return" if has_evaluations else "train/return"
    finished_runs = [run for run in runs if run.score is not None]
    if comparison.is_normalized and len(comparison.tasks) > 1:
        yield from _render_iqm_curves(comparison, return_column, colors)
    if not isinstance(comparison, CrossTaskComparison):  # each task's own section has the other figures
        yield from _render_learning_curves(comparison, runs, return_column, colors)
        yield from _render_losses(comparison, finished_runs, colors)
        yield from _render_model_errors(comparison, finished_runs, colors)


def compute_iqm_curve(comparison: Comparison, method: str, column: str) -> pd.DataFrame | None:
    """Return the IQM of ``method``'s normalized ``column``, as the columns value, low and high.

    The index is the environment step or, if the tasks have their own budgets, the fraction of the budget.
    Each run contributes its most recent value, from the first step at which every run has one. Return None
    if one of the method's scores has no logged curve, as for a score file.
    """
    runs = [record for record in comparison.records if record.method == method and record.score is not None]
    curves = {}
    for index, run in enumerate(runs):
        if not run.settings or (values := _get_logged_values([run], column)).empty:
            return None
        x = values.index / (1 if comparison.steps else run.steps or 1)
        curves[index] = pd.Series(comparison.normalize_scores(run.task, values.to_numpy()[:, 0]), x)
    aligned = _align_curves(pd.DataFrame(curves).sort_index(), MAX_IQM_POINTS)
    run_tasks = np.array([run.task for run in runs])
    iqm = statistics.compute_iqm_curve([aligned.to_numpy().T[run_tasks == task] for task in comparison.tasks])
    return pd.DataFrame(iqm.T, aligned.index, ["value", "low", "high"])


def _render_iqm_curves(
    comparison: Comparison, column: str, colors: dict[str, str]
) -> Iterator[RenderedFigure]:
    curves = {
        method: comparison.scale.factor * curve
        for method in comparison.complete_scores
        if (curve := compute_iqm_curve(comparison, method, column)) is not None
    }

    def draw(axes: Axes) -> None:
        for method, curve in curves.items():
            plot_line(axes, curve.index, curve["value"], colors[method])
            plot_interval(axes, curve.index, curve["low"], curve["high"], colors[method])
        if not comparison.steps:
            axes.xaxis.set_major_formatter(PercentFormatter(1))

    if curves:
        x_label = STEPS_LABEL if comparison.steps else "Fraction of each task's budget"
        panel = Panel("", x_label, f"IQM {comparison.scale.label}", draw)
        caption = (
            f"IQM of the normalized {RETURN_LABELS[column].lower()} over all tasks and seeds, with pointwise "
            "95% stratified bootstrap intervals."
        )
        legend = {comparison.get_label(method): colors[method] for method in curves}
        yield render_figure(f"{comparison.name}-iqm-curve", caption, [panel], legend, 3)


def _render_learning_curves(
    comparison: Comparison, runs: list[Record], column: str, colors: dict[str, str]
) -> Iterator[RenderedFigure]:
    max_seconds = max(run.metrics["wall_seconds"].max() for run in runs)
    time_unit, seconds_per_unit = (
        ("hours", 3600) if max_seconds > 7200 else ("minutes", 60) if max_seconds > 120 else ("seconds", 1)
    )

    def draw(task_runs: list[Record], use_wall_time: bool, axes: Axes) -> None:
        def get_x_values(seed_runs: list[Record], steps: pd.Index) -> pd.Index | pd.Series:
            if not use_wall_time:
                return steps
            wall_seconds = _get_logged_values(seed_runs, "wall_seconds").mean(axis=1)
            return wall_seconds.reindex(steps, method="ffill").fillna(0) / seconds_per_unit

        for method, method_runs in group_records(task_runs, lambda run: run.method).items():
            finished_runs = [run for run in method_runs if run.score is not None]
            if not (returns := _get_logged_values(finished_runs, column).ffill().dropna()).empty:
                plot_mean_and_std(axes, get_x_values(finished_runs, returns.index), returns, colors[method])
            for run in method_runs:
                if run.score is None and not (returns := _get_logged_values([run], column)).empty:
                    axes.plot(
                        get_x_values([run], returns.index), returns, ":", color=colors[method], linewidth=1
                    )

    runs_by_task = group_records((run for run in runs if column in run.metrics), lambda run: run.task)
    tasks = [task for task in comparison.tasks if task in runs_by_task]
    step_panels, time_panels = (
        [
            Panel(
                comparison.get_label(task),
                x_label,
                RETURN_LABELS[column],
                partial(draw, runs_by_task[task], use_wall_time),
            )
            for task in tasks
        ]
        for use_wall_time, x_label in ((False, STEPS_LABEL), (True, f"Wall time in {time_unit}"))
    )
    name, legend = f"{comparison.name}-curves", _make_legend(comparison, runs, colors)
    details = "Mean ± standard deviation over seeds."
    details += " Runs without a score are dotted." * any(run.score is None for run in runs)
    if len(tasks) == 1:
        yield render_figure(name, f"Learning curves. {details}", step_panels + time_panels, legend, 3)
    elif tasks:
        yield render_figure(name, f"Return against environment steps. {details}", step_panels, legend)
        yield render_figure(f"{name}-by-time", f"Return against wall time. {details}", time_panels, legend)


def _render_losses(
    comparison: Comparison, runs: list[Record], colors: dict[str, str]
) -> Iterator[RenderedFigure]:
    def draw(column: str, axes: Axes) -> None:
        axes.locator_params(nbins=3)
        for method, method_runs in group_records(runs, lambda run: run.method).items():
            losses = _get_logged_values(method_runs, column).dropna(axis=1, how="all")
            if not (losses := _align_curves(losses, MAX_LOSS_POINTS)).empty:
                low, median, high = np.percentile(losses, [25, 50, 75], axis=1)
                plot_line(axes, losses.index, median, colors[method])
                plot_interval(axes, losses.index, low, high, colors[method])

    columns = {
        column
        for run in runs
        for column in run.metrics.columns
        if column.startswith("loss/") and run.metrics[column].notna().any()
    }
    if panels := [Panel(column, STEPS_LABEL, "", partial(draw, column)) for column in sorted(columns)]:
        population = "all tasks and seeds" if len(comparison.tasks) > 1 else "seeds"
        caption = f"Training losses: median and interquartile range over {population}."
        legend = _make_legend(comparison, runs, colors)
        yield render_figure(f"{comparison.name}-losses", caption, panels, legend, 2.2)


def _render_model_errors(
    comparison: Comparison, runs: list[Record], colors: dict[str, str]
) -> Iterator[RenderedFigure]:
    runs = [run for run in runs if "error/forward" in run.metrics]

    def draw(names: Sequence[str], use_depth: bool, axes: Axes) -> None:
        if names != ["dtw_ratio"]:
            axes.set_yscale("log")
            # The default tick labels use mathtext, which is disabled so that user-supplied names are literal.
            axes.yaxis.set_major_formatter("{x:g}")
            axes.yaxis.set_minor_formatter(LogFormatter())
        get_values = _get_final_errors_by_depth if use_depth else _get_logged_values
        for method, method_runs in group_records(runs, lambda run: run.method).items():
            for name, line_style in zip(names, LINE_STYLES, strict=False):
                if not (values := get_values(method_runs, name)).empty:
                    plot_mean_and_std(axes, values.index, values, colors[method], line_style)

    error = "Squared error"
    plots = [
        ("One step, on the holdout", STEPS_LABEL, error, ["holdout/forward_model", "holdout/backward_model"]),
        ("One step, on new episodes", STEPS_LABEL, error, ["error/forward", "error/backward"]),
        ("Diversity of rollouts", STEPS_LABEL, "DTW, model over real", ["dtw_ratio"]),
        ("Compounding over 2h steps", "h", error, ["compounding/forward", "compounding/bidirectional"]),
        ("At equal depth", "h", error, ["at_depth/forward", "at_depth/backward"]),
    ]
    panels = [
        Panel(title, x_label, y_label, partial(draw, names, x_label == "h"))
        for title, x_label, y_label, names in plots
        if any(column.startswith(names[0]) for run in runs for column in run.metrics.columns)
    ]
    if panels:
        caption = (
            "Model errors, as means over seeds. Solid lines are forward predictions. Dashed lines are "
            "backward predictions or, for the compounding error, h steps in each direction. Errors against h "
            "are those of the final models."
        )
        legend = _make_legend(comparison, runs, colors)
        yield render_figure(f"{comparison.name}-model-errors", caption, panels, legend)


def _get_logged_values(runs: list[Record], column: str) -> pd.DataFrame:
    """Return a column for each of ``runs`` that logged ``column``, and a row for each logged step."""
    series = {index: run.metrics[column].dropna() for index, run in enumerate(runs) if column in run.metrics}
    return pd.DataFrame(series).sort_index()


def _align_curves(curves: pd.DataFrame, max_points: int) -> pd.DataFrame:
    """Forward-fill ``curves``, drop incomplete rows, and keep at most ``max_points``, including the last."""
    curves = curves.ffill().dropna()
    return curves.iloc[np.linspace(0, len(curves) - 1, min(len(curves), max_points)).round().astype(int)]


def _get_final_errors_by_depth(runs: list[Record], name: str) -> pd.DataFrame:
    """Return the last values of the metrics ``NAME/DEPTH``, with a row per depth and a column per run."""
    errors = {
        index: run.metrics.filter(regex=rf"^{name}/\d+$").iloc[-1].dropna() for index, run in enumerate(runs)
    }
    return pd.DataFrame(errors).rename(index=lambda column: int(column.rpartition("/")[2])).sort_index()


def _make_legend(comparison: Comparison, runs: list[Record], colors: dict[str, str]) -> dict[str, str]:
    methods = {run.method for run in runs}
    return {comparison.get_label(name): colors[name] for name in comparison.methods if name in methods}
