"""The figure of latent rollouts: each latent as its nearest real frame, and the errors by depth."""

from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from torch import Tensor

from benchmarks.analysis.state_figure import BASELINE_COLOR, DIRECTION_COLORS, FIGURE_WIDTH, REAL_COLOR
from benchmarks.reporting.plotting import COLORS
from modules.objectives.latent_rollouts import LatentRollouts

EXAMPLE_CANDIDATE_COUNT = 5
MAX_FRAME_SIZE = 1.0
"""In inches."""

CURVE_STYLES: dict[str, dict[str, Any]] = {
    "Constant latent": {"color": BASELINE_COLOR, "linestyle": "--"},
    "Forward prediction": {"color": DIRECTION_COLORS[1], "marker": "o"},
    "Cycle, real actions": {"color": DIRECTION_COLORS[-1], "marker": "o"},
    "Cycle, random actions": {"color": COLORS[2], "marker": "s"},
}


class RetrievalErrors(NamedTuple):
    """The errors of N predictions at each depth 1..K."""

    distances: np.ndarray  # [K, N]: to the correct frame
    ranks: np.ndarray  # [K, N]: 1 + the number of frames that are nearer than the correct one


def draw_latent_rollouts(frames: np.ndarray, rollouts: LatentRollouts) -> Figure:
    """Draw one of ``rollouts`` with the real ``frames``, [T + 1, C, H, W], above the errors of all."""
    errors = compute_retrieval_errors(rollouts)
    final_distances = errors["Cycle, real actions" if rollouts.cycles else "Forward prediction"].distances[-1]
    example_index = _select_example(errors["Constant latent"].distances[-1], final_distances)

    row_count, column_count = 3 if rollouts.cycles else 2, len(rollouts.forward)
    frame_size = min(MAX_FRAME_SIZE, (FIGURE_WIDTH - 0.5) / column_count)
    heights = [row_count * (frame_size + 0.15) + 0.25, 1.9]
    figure = Figure((FIGURE_WIDTH, sum(heights) + 0.6), layout="constrained")
    grid = figure.add_gridspec(2, height_ratios=heights)
    upper_figure, lower_figure = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    _draw_example(upper_figure, frames, rollouts, example_index)

    distance_axes, rank_axes = lower_figure.subplots(1, 2)
    depths = np.arange(1, column_count)
    for label, (distances, ranks) in errors.items():
        distance_axes.plot(depths, distances.mean(1), markersize=3, label=label, **CURVE_STYLES[label])
        rank_axes.plot(depths, np.median(ranks, axis=1), markersize=3, **CURVE_STYLES[label])
    distance_axes.set(
        title=f"Distance to the correct frame, mean of {len(final_distances)} starts", ylabel="2 − 2 cos"
    )
    rank_axes.set(title=f"Rank of the correct frame among {len(frames)}, median", ylabel="Rank (1 is best)")
    rank_axes.locator_params("y", integer=True)
    for axes in distance_axes, rank_axes:
        axes.set(xlabel="Depth (steps)", ylim=(0, 1.05 * axes.get_ylim()[1]))
        axes.locator_params("x", integer=True, min_n_ticks=1)
    figure.legend(handles=distance_axes.get_lines(), loc="outside lower center", ncols=len(errors))
    return figure


def compute_retrieval_errors(rollouts: LatentRollouts) -> dict[str, RetrievalErrors]:
    """Return the errors of ``rollouts`` by curve label.

    The correct frame is s_(t+k) for a forward prediction, and s_t for a cycle. ``Constant latent`` predicts
    s_(t+k) with s_t.
    """
    forward, start_indices = rollouts.forward, rollouts.start_indices.cpu().numpy()
    future_indices = start_indices + np.arange(1, len(forward))[:, None]

    def compute_errors(distance_tensor: Tensor, correct_indices: np.ndarray) -> RetrievalErrors:
        distances = distance_tensor.cpu().numpy()
        indices = np.broadcast_to(correct_indices, future_indices.shape)[..., None]
        correct_distances = np.take_along_axis(distances, indices, axis=-1)
        return RetrievalErrors(correct_distances[..., 0], 1 + (distances < correct_distances).sum(-1))

    errors = {
        "Constant latent": compute_errors(forward[:1].expand_as(forward[1:]), future_indices),
        "Forward prediction": compute_errors(forward[1:], future_indices),
    }
    if rollouts.cycles:
        errors["Cycle, real actions"] = compute_errors(rollouts.cycles.real, start_indices)
        errors["Cycle, random actions"] = compute_errors(rollouts.cycles.virtual, start_indices)
    return errors


def _select_example(changes: np.ndarray, errors: np.ndarray) -> int:
    """Return the index of the median of ``errors`` among the starts with the largest ``changes``.

    In a static scene, every row would show the same frame.
    """
    candidates = np.argsort(-changes)[:EXAMPLE_CANDIDATE_COUNT]
    return int(candidates[np.argsort(errors[candidates])[len(candidates) // 2]])


def _draw_example(figure: SubFigure, frames: np.ndarray, rollouts: LatentRollouts, index: int) -> None:
    """Draw the real frames of rollout ``index``, and below each the frame nearest to its prediction."""
    start, column_count = int(rollouts.start_indices[index]), len(rollouts.forward)
    rows = [
        ("Real", REAL_COLOR, list(range(start, start + column_count))),
        ("Forward", DIRECTION_COLORS[1], rollouts.forward[:, index].argmin(-1).tolist()),
    ]
    if rollouts.cycles:  # the backward pass starts from the last forward latent
        frame_indices = [*rollouts.cycles.backward[:, index].argmin(-1).tolist(), rows[-1][2][-1]]
        rows.append(("Backward", DIRECTION_COLORS[-1], frame_indices))
    margin = max(
        1e-3, (FIGURE_WIDTH / (MAX_FRAME_SIZE + 0.15) - column_count) / 2
    )  # keeps few frames together
    grid = figure.add_gridspec(
        len(rows), column_count + 2, width_ratios=[margin, *[1] * column_count, margin]
    )
    for row, (label, color, frame_indices) in enumerate(rows):
        row_axes = [figure.add_subplot(grid[row, 1 + column]) for column in range(column_count)]
        for column, (axes, frame_index) in enumerate(zip(row_axes, frame_indices, strict=True)):
            caption = f"t = {frame_index}"
            if label == "Forward" and column > 0:
                caption = f"→ {caption}"
            elif label == "Backward" and column < column_count - 1:
                caption = f"{caption} ←"
            draw_frame(axes, frames[frame_index], caption, color)
        row_axes[0].set_ylabel(label, color=color)
    figure.suptitle("The real frame nearest to each latent", fontsize=8)


def draw_frame(axes: Axes, frame: np.ndarray, caption: str, color: str) -> None:
    """Draw the uint8 ``frame``, [C, H, W], in ``axes``, with a border and a ``caption`` in ``color``."""
    image = frame.transpose(1, 2, 0) if len(frame) == 3 else frame.mean(0)
    axes.imshow(image, cmap="gray", vmin=0, vmax=255, interpolation="none")
    axes.set(xticks=[], yticks=[])
    axes.set_xlabel(caption, color=color, fontsize=7, labelpad=2)
    axes.spines[:].set(visible=True, color=color, linewidth=1)
