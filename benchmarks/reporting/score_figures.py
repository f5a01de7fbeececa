"""Figures of final scores: intervals, performance profiles and sweeps."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from matplotlib.axes import Axes

from benchmarks.reporting import statistics
from benchmarks.reporting.comparison import Comparison
from benchmarks.reporting.plotting import Panel, RenderedFigure, make_palette, plot_interval, render_figure
from benchmarks.reporting.statistics import METRICS, Estimate

GRID_POINT = re.compile(r"-([\w.]+)=(-?\d+(?:\.\d+)?(?:e[-+]?\d+)?)(?=-[\w.]+=|$)")
"""A numeric setting in the name that a suite's grid gives to a variant."""


def render_score_figures(comparison: Comparison, colors: dict[str, str]) -> Iterator[RenderedFigure]:
    """Yield the figures of ``comparison``'s final scores, with ``colors`` by method."""
    if not comparison.aggregates:
        return
    yield _render_intervals(comparison, colors)
    if comparison.is_normalized:
        yield _render_profiles(comparison, colors)
    yield from _render_sweeps(comparison)


def _render_intervals(comparison: Comparison, colors: dict[str, str]) -> RenderedFigure:
    def draw(metric: str, axes: Axes) -> None:
        for row, (method, estimates) in enumerate(comparison.aggregates.items()):
            value, low, high = estimates[metric].scale_by(comparison.scale.factor)
            if low is not None and high is not None:
                axes.barh(row, high - low, 0.6, low, color=colors[method], alpha=0.7, zorder=2)
            axes.vlines(value, row - 0.3, row + 0.3, color="black", linewidth=1.5, zorder=3)
        axes.use_sticky_edges = False
        axes.grid(axis="y", visible=False)
        axes.locator_params("x", nbins=4)

    x_label = comparison.scale.axis_label
    panels = [Panel(METRICS[metric], x_label, "", partial(draw, metric)) for metric in comparison.metrics]
    caption = "Aggregates and their 95% intervals."
    caption += " A smaller optimality gap is better." * comparison.is_normalized
    labels = [comparison.get_label(method) for method in comparison.aggregates]
    return render_figure(f"{comparison.name}-intervals", caption, panels, {}, 1 + 0.3 * len(labels), labels)


def _render_profiles(comparison: Comparison, colors: dict[str, str]) -> RenderedFigure:
    pooled_scores = np.concatenate(
        [runs for scores in comparison.complete_scores.values() for runs in scores]
    )
    thresholds = np.linspace(0, max(1, float(np.percentile(pooled_scores, 90))), 101)
    x = comparison.scale.factor * thresholds

    def draw(axes: Axes) -> None:
        for method, scores in comparison.complete_scores.items():
            value, low, high = statistics.compute_profile(scores, thresholds)
            axes.plot(x, value, color=colors[method])
            if comparison.aggregates[method]["iqm"].low is not None:
                plot_interval(axes, x, low, high, colors[method])
        axes.set(xlim=(0, x[-1]), ylim=(0, 1.02))

    panel = Panel("", f"{comparison.scale.axis_label} τ", "Fraction of runs above τ", draw)
    legend = {comparison.get_label(method): colors[method] for method in comparison.complete_scores}
    caption = "Performance profiles, with pointwise 95% intervals."
    return render_figure(f"{comparison.name}-profiles", caption, [panel], legend, 3)


def _render_sweeps(comparison: Comparison) -> Iterator[RenderedFigure]:
    metric = "median" if comparison.is_normalized else "mean"
    sweeps: dict[str, dict[str, dict[float, Estimate]]] = defaultdict(lambda: defaultdict(dict))
    for method, estimates in comparison.aggregates.items():
        for match in GRID_POINT.finditer(method):
            series_name = method[: match.start()] + method[match.end() :]
            sweeps[match[1]][series_name][float(match[2])] = estimates[metric]

    def draw(series: dict[str, dict[float, Estimate]], values: Sequence[float], axes: Axes) -> None:
        for points, color in zip(series.values(), make_palette(list(series)).values(), strict=True):
            indices, estimates = zip(*sorted((values.index(x), y) for x, y in points.items()), strict=True)
            value, low, high = comparison.scale.factor * np.array(estimates, float).T
            axes.plot(indices, value, "o-", color=color)
            axes.vlines(indices, low, high, color=color)
        axes.set_xticks(range(len(values)), [f"{value:g}".replace("-", "−") for value in values])

    for setting, series in sweeps.items():
        if len(values := sorted({value for points in series.values() for value in points})) > 1:
            y_label = f"{METRICS[metric]} {comparison.scale.label}"
            panel = Panel("", setting, y_label, partial(draw, series, values))
            caption = f"The sweep over {setting}, with 95% intervals."
            legend = {comparison.get_label(name): color for name, color in make_palette(list(series)).items()}
            yield render_figure(f"{comparison.name}-sweep-{setting}", caption, [panel], legend, 3)
