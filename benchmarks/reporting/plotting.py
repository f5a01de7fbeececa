"""The style, layout and rendering that all figures of a report share."""

import io
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.textpath import text_to_path
from matplotlib.ticker import EngFormatter

STEPS_LABEL = "Environment steps"
COLORS = [
    "#0072b2",
    "#d55e00",
    "#009e73",
    "#cc79a7",
    "#e69f00",
    "#56b4e9",
    "#5d3a9b",
    "#7f7f7f",
    "#8c564b",
    "#111111",
]
STYLE: dict[Any, Any] = {
    "axes.edgecolor": "#999999",
    "axes.formatter.limits": (-4, 6),  # bounds the width of a tick label
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "axes.titley": 1.0,  # automatic placement would measure every tick label
    "figure.autolayout": False,
    "figure.constrained_layout.use": False,
    "font.size": 9,
    "grid.color": "#ececec",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals reject the default Type 3 fonts
    "svg.hashsalt": "roundtrip",
    "text.parse_math": False,  # a $ in a user-supplied name is literal
    "xtick.bottom": False,  # the grid lines mark the ticks
    "ytick.left": False,
}

# The layout, in inches. Fixed margins avoid Matplotlib's layout engines, which dominate the rendering time.
LEFT_MARGIN, RIGHT_MARGIN, TOP_MARGIN, BOTTOM_MARGIN = 0.75, 0.2, 0.32, 0.52
LEGEND_ROW_HEIGHT, LEGEND_HANDLE_WIDTH = 0.2, 0.6


class RenderedFigure(NamedTuple):
    name: str
    caption: str
    svg: bytes
    pdf: bytes


class Panel(NamedTuple):
    title: str
    x_label: str
    y_label: str
    draw: Callable[[Axes], object]


def render_figure(
    name: str,
    caption: str,
    panels: Sequence[Panel],
    legend: dict[str, str],
    panel_height: float = 2.5,
    row_labels: Sequence[str] = (),
) -> RenderedFigure:
    """Render ``panels`` in a grid, as SVG and PDF.

    Args:
        name: The stem of the figure's file names.
        caption: The text below the figure in the HTML page and in LaTeX.
        panels: The subplots, in row-major order.
        legend: The color of each label in the legend below the grid.
        panel_height: The height of a row of the grid, in inches.
        row_labels: If not empty, the labels of y = 0, 1, ..., which a single row of panels shares.
    """
    column_count = len(panels) if len(panels) <= 4 else 3 if len(panels) <= 6 else 4
    row_count = math.ceil(len(panels) / column_count)
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Data has no positive")
        label_width, left_margin = (_measure_width(row_labels), 0.2) if row_labels else (0, LEFT_MARGIN)
        legend_column_width = _measure_width(legend) + LEGEND_HANDLE_WIDTH
        grid_width = max(5.5, min(4.2 * column_count, 10.5))
        width = max(grid_width, label_width + 2.2 * column_count, legend_column_width)
        legend_column_count = max(1, min(len(legend), int(width / legend_column_width)))
        legend_height = LEGEND_ROW_HEIGHT * math.ceil(len(legend) / legend_column_count) + 0.1 * bool(legend)
        height, panel_width = panel_height * row_count + legend_height, (width - label_width) / column_count

        figure = Figure((width, height))
        for index, panel in enumerate(panels):
            row, column = divmod(index, column_count)
            axes = figure.add_axes(
                (
                    (label_width + column * panel_width + left_margin) / width,
                    (height - (row + 1) * panel_height + BOTTOM_MARGIN) / height,
                    (panel_width - left_margin - RIGHT_MARGIN) / width,
                    (panel_height - TOP_MARGIN - BOTTOM_MARGIN) / height,
                )
            )
            _label_axes(axes, panel, left_margin)
            panel.draw(axes)
            if row_labels:
                visible_labels = row_labels if index == 0 else []
                axes.set_yticks(range(len(visible_labels)), visible_labels)
                axes.set_ylim(len(row_labels) - 0.4, -0.6)
        if legend:
            handles = [Line2D([], [], color=color, linewidth=2) for color in legend.values()]
            figure.legend(handles, list(legend), loc="lower center", ncols=legend_column_count, borderpad=0)
        svg, pdf = io.BytesIO(), io.BytesIO()
        figure.savefig(svg, format="svg", metadata={"Date": None})
        figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return RenderedFigure(name, caption, svg.getvalue(), pdf.getvalue())


def make_palette(names: Sequence[str]) -> dict[str, str]:
    return {name: COLORS[index % len(COLORS)] for index, name in enumerate(names)}


def plot_line(axes: Axes, x: Any, y: Any, color: str, line_style: str = "-") -> None:
    """Plot ``y`` against ``x``, with markers if there are few points."""
    marker = "o" if len(y) < 8 else ""
    axes.plot(x, y, color=color, linestyle=line_style, linewidth=1.5, marker=marker, markersize=3)


def plot_interval(axes: Axes, x: Any, low: Any, high: Any, color: str) -> None:
    """Shade the area between ``low`` and ``high``, unless it is empty."""
    if np.any(np.asarray(low) < np.asarray(high)):
        axes.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)


def plot_mean_and_std(
    axes: Axes, x: pd.Index | pd.Series, values: pd.DataFrame, color: str, line_style: str = "-"
) -> None:
    """Plot the mean of the columns of ``values`` and, on a linear axis, ± one standard deviation."""
    mean, std = values.mean(axis=1), values.std(axis=1)
    plot_line(axes, x, mean, color, line_style)
    if axes.get_yscale() == "linear":
        plot_interval(axes, x, mean - std, mean + std, color)


def _label_axes(axes: Axes, panel: Panel, left_margin: float) -> None:
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
    width, height = axes.bbox.width / axes.figure.dpi, axes.bbox.height / axes.figure.dpi
    axes.xaxis.set_label_coords(0.5, -0.27 / height)
    axes.yaxis.set_label_coords((0.18 - left_margin) / width, 0.5)
    axes.yaxis.get_offset_text().set_horizontalalignment("right")  # a factor would overlap the title
    axes.locator_params(nbins=5)
    if panel.x_label == STEPS_LABEL:
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.locator_params("x", nbins=4, steps=[1, 2, 2.5, 5, 10])


def _measure_width(labels: Iterable[str]) -> float:
    """Return the width of the widest of ``labels`` in inches, or 0 if there are none."""
    font = FontProperties()
    widths = (text_to_path.get_text_width_height_descent(label, font, False)[0] for label in labels)
    return max(widths, default=0) / 72
