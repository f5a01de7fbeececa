"""The figure of a state model's rollouts: beside the real trajectory, and as their error by depth."""

import math

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import LogLocator

from benchmarks.reporting.plotting import COLORS
from modules.world.rollout_preview import StateRollouts

FIGURE_WIDTH = 7.0
"""In inches: the text width of a two-column paper."""

REAL_COLOR, BASELINE_COLOR = "#111111", "#7f7f7f"
DIRECTION_COLORS = {1: COLORS[0], -1: COLORS[1]}
DIRECTION_LABELS = {1: "Forward rollout", -1: "Backward rollout"}
MAX_DIMENSION_COUNT = 6
MAX_DRAWN_START_COUNT = 3


def draw_state_rollouts(states: np.ndarray, rollouts: StateRollouts) -> Figure:
    """Draw ``rollouts`` over the real ``states``, [T + 1, O], with one panel per state dimension."""
    start_indices = rollouts.start_indices.cpu().numpy()
    predictions = {
        direction: samples.cpu().numpy()
        for direction, samples in ((1, rollouts.forward), (-1, rollouts.backward))
        if samples is not None
    }
    dimensions = _select_dimensions(states)
    column_count = 1 if len(dimensions) <= 3 else 2
    row_count = math.ceil(len(dimensions) / column_count)
    figure = Figure((FIGURE_WIDTH, 1.3 + 0.85 * max(2, row_count)), layout="constrained")
    grid = figure.add_gridspec(
        row_count, column_count + 1, width_ratios=[2.6] * column_count + [column_count]
    )
    for index, dimension in enumerate(dimensions):
        axes = figure.add_subplot(grid[divmod(index, column_count)])
        samples = {direction: values[..., dimension] for direction, values in predictions.items()}
        _draw_dimension(axes, states[:, dimension], start_indices, samples)
        is_last_in_column = index + column_count >= len(dimensions)
        axes.set(ylabel=f"State {dimension}", xlabel="Agent step" if is_last_in_column else "")
        axes.tick_params(labelbottom=is_last_in_column)
    figure.align_ylabels()
    _draw_errors(figure.add_subplot(grid[:, -1]), states, start_indices, predictions)

    handles = [
        Line2D([], [], color=REAL_COLOR, linewidth=1, label="Real"),
        Line2D([], [], color=REAL_COLOR, marker="o", markersize=4, linestyle="", label="Start state"),
        *(Line2D([], [], color=DIRECTION_COLORS[key], label=DIRECTION_LABELS[key]) for key in predictions),
        Line2D([], [], color=BASELINE_COLOR, linestyle="--", label="Constant state"),
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))
    return figure


def compute_errors_by_depth(
    states: np.ndarray, start_indices: np.ndarray, predictions: np.ndarray, direction: int
) -> np.ndarray:
    """Return the root mean squared error at depths 1..K, in standard deviations of each state dimension.

    Args:
        states: The real states, [T + 1, O]. Dimensions that are constant are omitted.
        start_indices: The time of each rollout's start state, [N].
        predictions: The predicted states, [K + 1, N, O].
        direction: 1 for forward rollouts, and −1 for backward rollouts.
    """
    dimensions = _find_varying_dimensions(states)
    expected = states[start_indices + direction * np.arange(len(predictions))[:, None]]
    scales = states.std(0, dtype=np.float64)[dimensions]
    residuals = (predictions - expected)[1:, :, dimensions] / np.where(scales > 0, scales, 1)
    return np.sqrt(np.square(residuals).mean((1, 2)))


def _find_varying_dimensions(states: np.ndarray) -> np.ndarray:
    """Return the indices of the dimensions that are not constant, or of all if every one is."""
    is_varying = np.ptp(states, axis=0) > 1e-6
    return np.flatnonzero(is_varying | ~is_varying.any())


def _select_dimensions(states: np.ndarray) -> np.ndarray:
    """Return evenly spaced dimensions, so that the selection does not depend on the model's error."""
    dimensions = _find_varying_dimensions(states)
    positions = np.linspace(0, len(dimensions) - 1, min(len(dimensions), MAX_DIMENSION_COUNT))
    return dimensions[positions.round().astype(int)]


def _draw_dimension(
    axes: Axes, values: np.ndarray, start_indices: np.ndarray, predictions: dict[int, np.ndarray]
) -> None:
    """Draw the first rollouts that do not overlap. ``predictions`` holds [K + 1, S, N] by direction."""
    depth = len(predictions[1]) - 1
    columns = np.arange(0, len(start_indices), 2 * depth + 2)[:MAX_DRAWN_START_COUNT]
    starts = start_indices[columns]
    for direction, samples in predictions.items():
        color = DIRECTION_COLORS[direction]
        for column, start in zip(columns, starts, strict=True):
            steps = start + direction * np.arange(depth + 1)
            axes.plot(steps, samples[:, :, column], color=color, linewidth=0.5, alpha=0.25)
            axes.plot(steps, samples[:, :, column].mean(1), color=color, linewidth=1.8)
    axes.plot(values[: starts[-1] + depth + 1], color=REAL_COLOR, linewidth=0.8)
    axes.plot(starts, values[starts], "o", color=REAL_COLOR, markersize=4)
    axes.margins(x=0.01, y=0.1)
    axes.locator_params("x", integer=True, nbins=7, steps=[1, 2, 5, 10])
    axes.locator_params("y", nbins=4)


def _draw_errors(
    axes: Axes, states: np.ndarray, start_indices: np.ndarray, predictions: dict[int, np.ndarray]
) -> None:
    depths = np.arange(1, len(predictions[1]))
    constant_states = np.broadcast_to(states[start_indices], predictions[1][:, 0].shape)
    baseline_errors = compute_errors_by_depth(states, start_indices, constant_states, direction=1)
    axes.plot(depths, baseline_errors, "--", color=BASELINE_COLOR)
    for direction, samples in predictions.items():
        errors = compute_errors_by_depth(states, start_indices, samples.mean(1), direction)
        axes.plot(depths, errors, "o-", color=DIRECTION_COLORS[direction], markersize=3)
    axes.set(xlabel="Depth (steps)", ylabel="Normalized RMSE", yscale="log")
    axes.set_title(f"Error over {len(start_indices)} starts")
    axes.locator_params("x", integer=True, nbins=5)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")  # the default labels are mathtext, which the style disables
    axes.minorticks_off()
