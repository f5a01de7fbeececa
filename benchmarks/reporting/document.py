"""Builds a report and writes its directory."""

import base64
import re
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2

from benchmarks.reporting import formats
from benchmarks.reporting.comparison import Comparison
from benchmarks.reporting.cross_task import CrossTaskComparison
from benchmarks.reporting.curve_figures import render_curve_figures
from benchmarks.reporting.grouping import build_comparisons
from benchmarks.reporting.hyperparameters import make_hyperparameter_table
from benchmarks.reporting.notes import collect_warnings, describe_protocol
from benchmarks.reporting.options import ReportOptions
from benchmarks.reporting.output import PAGE, SUMMARY, replace_report
from benchmarks.reporting.plotting import COLORS, RenderedFigure, make_palette
from benchmarks.reporting.records import read_records
from benchmarks.reporting.score_figures import render_score_figures
from benchmarks.reporting.score_tables import make_score_tables
from benchmarks.reporting.table import Table

SUMMARY_COLUMNS = ["suite", "method", "metric", "value", "low", "high", "tasks", "runs"]


class Section(NamedTuple):
    """The contents of the report for one comparison. The first table holds the scores by task."""

    title: str
    protocol: str
    warnings: list[str]
    tables: list[Table]
    figures: list[RenderedFigure]

    def format_own_scores(self) -> tuple[list[str], list[list[str]]]:
        """Return the header and the rows of the score table as plain text, without the published columns."""
        table = self.tables[0]
        header, *rows = (
            [formats.format_text(entry) for entry in (row[0], *row[1 + table.published_column_count :])]
            for row in table.rows_with_header
        )
        return header, rows


class Report(NamedTuple):
    sections: list[Section]
    summary_rows: list[list[object]]


def write_report(
    paths: Sequence[Path], output_directory: Path, options: ReportOptions | None = None
) -> Report:
    """Write the report on the run directories and score files in ``paths`` to ``output_directory``.

    Raises:
        UserError: If an input is invalid, or ``options`` names something that the inputs do not contain.
            Nothing is written in that case.
    """
    comparisons = build_comparisons(read_records(paths), options)
    methods = list(dict.fromkeys(method for comparison in comparisons for method in comparison.methods))
    # A method has one color in all sections, unless that would give two methods the same color.
    sections = [
        _build_section(
            comparison, make_palette(methods if len(methods) <= len(COLORS) else comparison.methods)
        )
        for comparison in comparisons
    ]
    report = Report(sections, make_summary_rows(comparisons))
    title = ", ".join(dict.fromkeys(path.resolve().name for path in paths))
    replace_report(_render_files(title, report), output_directory)
    return report


def make_summary_rows(comparisons: list[Comparison]) -> list[list[object]]:
    """Return the rows of summary.csv, which use neither display names nor ``options.scale``."""
    return [
        [
            comparison.name,
            method,
            metric,
            *estimate,
            len(comparison.tasks),
            sum(map(len, comparison.complete_scores[method])),
        ]
        for comparison in comparisons
        for method, estimates in comparison.aggregates.items()
        for metric, estimate in estimates.items()
    ]


def _build_section(comparison: Comparison, colors: dict[str, str]) -> Section:
    tables = list(make_score_tables(comparison))
    if not isinstance(comparison, CrossTaskComparison) and (table := make_hyperparameter_table(comparison)):
        tables.append(table)
    figures = [*render_score_figures(comparison, colors), *render_curve_figures(comparison, colors)]
    warnings = list(collect_warnings(comparison))
    return Section(comparison.title, describe_protocol(comparison), warnings, tables, figures)


def _render_files(title: str, report: Report) -> dict[str, bytes]:
    """Return the contents of the report's files by relative path."""
    contents: dict[str, str | bytes] = {
        PAGE: _render_page(title, report.sections),
        SUMMARY: formats.format_csv_rows([SUMMARY_COLUMNS, *report.summary_rows]),
    }

    def make_unique_stem(directory: str, name: str) -> str:
        """Return a stem that is unused in ``directory``, and valid in a file name and a LaTeX label."""
        stem = re.sub(r"[^\w.=-]|^\W", "_", name, flags=re.ASCII)[-150:]
        while f"{directory}/{stem}.tex" in contents:
            stem += "_"
        return stem

    for section in report.sections:
        for table in section.tables:
            stem = make_unique_stem("tables", table.name)
            contents[f"tables/{stem}.md"] = formats.format_markdown(table)
            contents[f"tables/{stem}.tex"] = formats.format_latex(table, stem)
            contents[f"tables/{stem}.csv"] = formats.format_csv(table)
        for figure in section.figures:
            stem, caption = make_unique_stem("figures", figure.name), f"{section.title}. {figure.caption}"
            contents[f"figures/{stem}.pdf"], contents[f"figures/{stem}.svg"] = figure.pdf, figure.svg
            contents[f"figures/{stem}.tex"] = formats.format_latex_figure(stem, caption)
    return {name: data.encode() if isinstance(data, str) else data for name, data in contents.items()}


def _render_page(title: str, sections: list[Section]) -> str:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True)
    environment.filters |= {
        "text": formats.format_text,
        "base64": lambda content: base64.b64encode(content).decode(),
    }
    template = (files(__package__) / "page.html.jinja").read_text(encoding="utf-8")
    return environment.from_string(template).render(title=title, sections=sections)
