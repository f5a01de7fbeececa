"""The figure of frame rollouts: a strip of real frames, the model's predictions, and their difference."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from benchmarks.analysis.latent_figure import MAX_FRAME_SIZE, draw_frame
from benchmarks.analysis.state_figure import BASELINE_COLOR, DIRECTION_COLORS, FIGURE_WIDTH, REAL_COLOR
from datamodules.runtime.errors import UserError
from modules.world.frame_rollouts import FrameRollouts

MAX_COLUMN_COUNT = 10
MAX_CONTEXT_COLUMN_COUNT = 2


def draw_frame_rollouts(rollouts: FrameRollouts) -> Figure:
    """Draw some frames of ``rollouts`` in three rows, above the pixel error of all its predictions."""
    real, predicted = rollouts.real_frames.cpu().numpy(), rollouts.predicted_frames.cpu().numpy()
    if not (real.shape == predicted.shape and real.ndim == 4 and real.dtype == predicted.dtype == np.uint8):
        raise UserError(
            "FrameRollouts must hold two uint8 tensors of one shape [T, C, H, W], not "
            f"{real.dtype} {real.shape} and {predicted.dtype} {predicted.shape}."
        )
    context_length = min(rollouts.context_length, len(real))
    indices = select_columns(len(real), context_length)
    frame_width = min(MAX_FRAME_SIZE, (FIGURE_WIDTH - 0.5) / len(indices))
    heights = [3 * frame_width * real.shape[2] / real.shape[3] + 0.35, 1.5]
    layout = ConstrainedLayoutEngine(w_pad=0.02, h_pad=0.03, wspace=0, hspace=0)
    figure = Figure((FIGURE_WIDTH, sum(heights) + 0.45), layout=layout)
    grid = figure.add_gridspec(2, height_ratios=heights, hspace=0.06)

    strip_axes = figure.add_subfigure(grid[0]).subplots(3, len(indices), squeeze=False)
    differences = np.abs(predicted.astype(np.int16) - real).astype(np.uint8)
    for (real_axes, predicted_axes, difference_axes), index in zip(strip_axes.T, indices, strict=True):
        depth = index + 1 - context_length
        color = DIRECTION_COLORS[1] if depth > 0 else BASELINE_COLOR
        draw_frame(real_axes, real[index], "", REAL_COLOR)
        draw_frame(predicted_axes, predicted[index], "", color)
        draw_frame(difference_axes, differences[index], f"+{depth}" if depth > 0 else "Context", color)
    for axes, label in zip(strip_axes[:, 0], ("Real", "Model", "Difference"), strict=True):
        axes.set_ylabel(label)

    error_axes = figure.add_subfigure(grid[1]).subplots()
    depths = np.arange(len(real)) + 1 - context_length
    model_errors, constant_errors = compute_pixel_errors(real, predicted, context_length)
    error_axes.plot(depths, model_errors, color=DIRECTION_COLORS[1], marker="o", markersize=2, label="Model")
    if context_length > 0:
        error_axes.plot(
            depths[context_length - 1 :],
            constant_errors[context_length - 1 :],
            color=BASELINE_COLOR,
            linestyle="--",
            label="Last context frame",
        )
    error_axes.set(xlabel="Open-loop steps after the context", ylabel="RMSE (0–255)")
    error_axes.set_ylim(bottom=0)
    error_axes.locator_params("x", integer=True, min_n_ticks=1)
    error_axes.legend(ncols=2)
    return figure


def select_columns(frame_count: int, context_length: int) -> list[int]:
    """Return the indices of the last context frames, and of evenly spaced open-loop frames."""
    context_indices = list(range(context_length))[-MAX_CONTEXT_COLUMN_COUNT:]
    column_count = min(frame_count - context_length, MAX_COLUMN_COUNT - len(context_indices))
    open_loop_indices = np.linspace(context_length, frame_count - 1, column_count).round().astype(int)
    return context_indices + open_loop_indices.tolist()


def compute_pixel_errors(
    real: np.ndarray, predicted: np.ndarray, context_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the RMSE of each of the ``real`` frames from ``predicted``, and from the last context frame."""

    def compute_rmse(frames: np.ndarray) -> np.ndarray:
        return np.sqrt(np.square(real.astype(float) - frames).mean((1, 2, 3)))

    return compute_rmse(predicted), compute_rmse(real[context_length - 1])
