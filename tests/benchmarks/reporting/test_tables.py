"""Bold entries, minus signs, hyperparameters, and the LaTeX output."""

import csv
import shutil
import subprocess

import pytest

from benchmarks.reporting import formats, score_tables
from benchmarks.reporting.document import write_report
from benchmarks.reporting.hyperparameters import make_hyperparameter_table
from benchmarks.reporting.options import ReportOptions
from benchmarks.reporting.table import Number
from tests.helpers.report_inputs import read_comparisons, write_run, write_scores


def get_bold_columns(table, row_index):
    row = zip(table.header, table.rows[row_index], strict=True)
    return [name for name, entry in row if isinstance(entry, Number) and entry.is_best]


@pytest.mark.parametrize(
    ("bold", "expected"), [("all", ["SimPLe (published)"]), ("own", ["a", "b"]), ("none", [])]
)
def test_bold_includes_ties_and_excludes_reference_scores(bold, expected, tmp_path):
    """On Pong, Human scores 14.6 and SimPLe 12.8."""
    path = write_scores(tmp_path, {("a", "pong"): [5.01], ("b", "pong"): [4.99], ("c", "pong"): [4.9]})
    table = score_tables.make_scores_table(*read_comparisons(path, bold=bold, published=["Human", "S*"]))
    assert get_bold_columns(table, 0) == expected
    assert ("Bold marks" in table.caption) == bool(expected)


def test_latex_groups_published_columns_under_one_heading(tmp_path):
    path = write_scores(tmp_path, {("SPR", "pong"): [5]})
    table = score_tables.make_scores_table(*read_comparisons(path, published=["DrQ", "SPR"]))
    assert "{Published} \\\\\n\\cmidrule(lr){2-3}\nTask & DrQ & SPR & SPR" in formats.format_latex(table, "a")


def test_the_lowest_optimality_gap_is_bold_and_a_single_method_is_not(tmp_path):
    path = write_scores(tmp_path, {("a", "pong"): [5], ("b", "pong"): [-5]})
    table = score_tables.make_aggregates_table(*read_comparisons(path))
    assert (get_bold_columns(table, 0), get_bold_columns(table, 1)) == (table.header[1:], [])
    assert not get_bold_columns(score_tables.make_aggregates_table(*read_comparisons(path, methods=["a"])), 0)


def test_each_format_has_its_own_bold_and_minus_sign(tmp_path):
    path = write_scores(tmp_path, {("a-b", "pendulum"): [-151, -149], ("c", "pendulum"): [-300]})
    write_report([path], tmp_path / "report")
    markdown, latex, csv_text = (
        (tmp_path / f"report/tables/pendulum-scores.{suffix}").read_text() for suffix in ("md", "tex", "csv")
    )
    assert "| **−150.0** ± 1.4 | −300.0 |" in markdown and "| a-b |" in markdown
    assert r"\textbf{\boldmath$-$150.0} $\pm$ 1.4 & $-$300.0" in latex
    assert r"\label{tab:pendulum-scores}" in latex
    assert "<strong>−150.0</strong> ± 1.4" in (tmp_path / "report/report.html").read_text()
    row = next(csv.DictReader(csv_text.splitlines()))
    assert (row["a-b"], row["c"]) == ("-150.0", "-300.0")
    assert str(Number(-0.01)) == "0.0"


def test_hyperparameters_list_differences_first_and_split_by_task(tmp_path):
    for task in ("finger-spin", "cheetah-run"):
        write_run(tmp_path, "a", 1, 5, task=task, model={"z": -1, "only_a": True, "note": "=1+1"})
        write_run(tmp_path, "b", 1, 5, task=task, model={"z": 2.5, "note": "=1+1"})
    [comparison] = read_comparisons(tmp_path)
    for record in comparison.records:
        record.settings["env.action_repeat"] = 2 if record.task == "finger-spin" else 4
    table = make_hyperparameter_table(comparison)
    assert [list(map(formats.format_text, row)) for row in table.rows[:4]] == [
        ["model.z", "−1", "2.5"],
        ["model.only_a", "true", "–"],
        ["env.action_repeat (finger-spin)", "2", "2"],
        ["env.action_repeat (cheetah-run)", "4", "4"],
    ]
    assert table.separator_indices == [1, 2]
    assert {"model.z,-1,2.5", "model.note,'=1+1,'=1+1"} <= set(formats.format_csv(table).splitlines())


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="requires pdflatex, with booktabs and graphicx")
@pytest.mark.parametrize("layout", ["onecolumn", "twocolumn"])
def test_latex_compiles_with_resolved_labels_and_no_overflow(layout, tmp_path):
    settings = {f"option_{index}": -index for index in range(2 * formats.MAX_LATEX_ROWS)}
    for seed in (1, 2):
        for horizon in (3, 6):
            write_run(tmp_path / "runs", f"spr-model.horizon={horizon}", seed, 100 * horizon, model=settings)
    method = r"[a] *&%$#_{}\undefined ~^<>|`--"
    tasks = ["pong", "ms_pacman", "hopper", "pendulum", "my_env:Größe%-v0"]
    scores = {(name, task): [-9 * len(name), -3] for name in (method, "b") for task in tasks}
    paths, output_directory = [tmp_path / "runs", write_scores(tmp_path, scores)], tmp_path / "report"
    write_report(paths, output_directory, ReportOptions(names={"b": "Größe, λ ≥ 0.5†"}))

    lines = [rf"\documentclass[{layout}]{{article}}", r"\usepackage{booktabs,graphicx}", r"\begin{document}"]
    for path in sorted(output_directory.glob("*/*.tex")):
        directory = path.parent.name
        lines.append(rf"\input{{{directory}/{path.name}}}\ref{{{directory[:3]}:{path.stem}}}\clearpage")
    (output_directory / "paper.tex").write_text("\n".join([*lines, r"\end{document}"]))
    for _ in range(2):  # the second pass resolves the references
        process = subprocess.run(
            ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"],
            cwd=output_directory,
            capture_output=True,
            encoding="latin-1",
            timeout=120,
        )
        assert process.returncode == 0, process.stdout[-2000:]
    for warning in ("undefined references", "multiply defined", "Float too large", "Overfull"):
        assert warning not in process.stdout
