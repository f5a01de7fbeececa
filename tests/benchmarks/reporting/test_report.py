"""The report: its headings, warnings, figures and files."""

import csv
import html
import re
import resource

import pytest

from benchmarks import report
from benchmarks.config.presets import list_benchmark_tasks
from benchmarks.reporting import notes, score_tables
from benchmarks.reporting.curve_figures import render_curve_figures
from benchmarks.reporting.output import MANIFEST
from benchmarks.reporting.published import load_published_scores
from benchmarks.runs.directory import RunDirectory, record_planned_runs
from datamodules.runtime.errors import UserError
from tests.helpers.report_inputs import read_comparisons, write_run, write_score_file


def write_task_scores(directory, tasks):
    rows = "".join(f"mine,{task},1,5\n" for task in tasks)
    return write_score_file(directory, f"method,task,seed,score\n{rows}")


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()
    }


def test_published_medians_are_reproduced_from_the_packaged_scores(tmp_path):
    published_rows = (
        load_published_scores()
        .query("method == 'PlayVirtual'")
        .assign(seed=1)
        .rename(columns={"mean": "score"})
    )
    comparisons = read_comparisons(
        write_score_file(tmp_path, published_rows.to_csv(index=False)),
        scale="paper",
        published=["*", "PlayVirtual"],
    )
    assert [comparison.name for comparison in comparisons] == ["atari100k", "dmc100k", "dmc500k"]
    assert comparisons[0].tasks == list_benchmark_tasks()["atari"]
    for comparison, median, scale in zip(
        comparisons, ("47.2", "800.5", "935.0"), (100, 1000, 1000), strict=True
    ):
        table = score_tables.make_scores_table(comparison)
        assert table.header[-2:] == ["PlayVirtual (published)", "PlayVirtual"]
        assert list(map(str, table.rows[-2][-2:])) == [median, median]
        assert f"{scale * comparison.aggregates['PlayVirtual']['median'].value:.1f}" == median


def test_the_title_of_a_partial_benchmark_states_its_coverage(tmp_path):
    games = list_benchmark_tasks()["atari"]
    [complete] = read_comparisons(write_task_scores(tmp_path, games))
    assert complete.title == "Atari, 100,000 steps" and "Missing" not in "".join(
        notes.collect_warnings(complete)
    )
    [partial] = read_comparisons(write_task_scores(tmp_path, games[2:]))
    assert all("24 of 26 games" in table.caption for table in score_tables.make_score_tables(partial))
    assert "Missing: alien, amidar." in "".join(notes.collect_warnings(partial))
    [extended] = read_comparisons(write_task_scores(tmp_path, [*list_benchmark_tasks()["dmc"], "hopper-hop"]))
    assert extended.title.endswith("6 of 6 tasks and 1 more")
    assert "outside the benchmark: hopper-hop." in "".join(notes.collect_warnings(extended))


def test_task_aliases_are_resolved_and_misspellings_get_a_suggestion(tmp_path):
    [dmc] = read_comparisons(write_task_scores(tmp_path, ["Cup Catch", "dmc_finger_spin"]))
    assert dmc.tasks == ["finger-spin", "ball_in_cup-catch"]
    comparisons = read_comparisons(write_task_scores(tmp_path, ["boxing", "Seaqeust", "venture", "my_maze"]))
    warnings = {comparison.subject: "".join(notes.collect_warnings(comparison)) for comparison in comparisons}
    assert {subject for subject, text in warnings.items() if "Did you mean" in text} == {"atari", "Seaqeust"}
    assert "'Seaqeust' is reported in a separate section. Did you mean 'seaquest'?" in warnings["atari"]
    assert "venture is not an Atari-100k game" in warnings["venture"]


@pytest.mark.parametrize("has_manifest", [True, False])
def test_a_second_report_deletes_stale_files_and_keeps_user_files(has_manifest, tmp_path):
    output_directory = tmp_path / "paper"
    report.generate_report([write_task_scores(tmp_path, ["ant"])], output_directory)
    if not has_manifest:
        for path in [output_directory / MANIFEST, *output_directory.glob("figures/*.tex")]:
            path.unlink()  # release 0.1.0 wrote neither
    user_files = {"tables/my-scores.csv": b"a", "figures/my-curves.pdf": b"b", "main.tex": b"c"}
    for name, content in user_files.items():
        (output_directory / name).write_bytes(content)
    for directory in (output_directory, tmp_path / "fresh"):
        report.generate_report([write_task_scores(tmp_path, ["hopper"])], directory)
    assert read_files(output_directory) == read_files(tmp_path / "fresh") | user_files


def test_a_failed_write_leaves_the_previous_report_and_names_the_path(tmp_path):
    output_directory = tmp_path / "report"
    report.generate_report([write_task_scores(tmp_path, ["ant"])], output_directory)
    expected, path = read_files(output_directory), write_task_scores(tmp_path, ["hopper"])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))  # write() fails partway, as on a full disk
    try:
        with pytest.raises(OSError, match=r"File too large.*report/report\.html"):
            report.generate_report([path], output_directory)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files(output_directory) == expected


def test_runs_without_a_score_are_listed_and_excluded_from_aggregates(tmp_path):
    for seed, score, status in [
        (1, 100, "finished"),
        (3, 300, "finished"),
        (2, 9e9, "failed"),
        (4, 9e9, None),
    ]:
        write_run(tmp_path, "spr", seed, score, status=status)
    write_run(tmp_path, "spr", 1, 500, task="reacher-easy")
    write_run(tmp_path, "partial", 1, 900)
    record_planned_runs(tmp_path, {RunDirectory(tmp_path / "spr/cheetah-run/seed5"): 100_000})
    [comparison] = read_comparisons(tmp_path)
    assert [(method, row["mean"].value) for method, row in comparison.aggregates.items()] == [("spr", 0.35)]
    warnings = "\n".join(notes.collect_warnings(comparison))
    for status, seed in [("Failed", 2), ("Unfinished", 4), ("Not started", 5)]:
        assert f"{status}, and excluded: spr on cheetah-run seed {seed}." in warnings
    assert (
        "partial has no aggregates" in warnings
        and "No intervals for spr" in warnings
        and "2 different versions" in warnings
    )
    assert "final policy" in notes.describe_protocol(comparison) and "10 episode" in notes.describe_protocol(
        comparison
    )


def test_published_scores_require_a_matching_budget_and_protocol(tmp_path):
    write_run(tmp_path / "long", "spr", 1, 700, steps=500_000)
    short, long = read_comparisons(tmp_path / "long")
    assert (short.scores["spr", "cheetah-run"], long.scores["spr", "cheetah-run"]) == ([70], [700])
    assert [
        comparison.published.query("method == 'PlayVirtual'")["env_steps"].item()
        for comparison in (short, long)
    ] == [1e5, 5e5]

    write_run(tmp_path / "other_budget", "spr", 1, 700, steps=60_000)
    write_run(tmp_path / "changed", "spr", 1, 700, env={"action_repeat": 2})
    other_budget, changed = read_comparisons(tmp_path / "other_budget", tmp_path / "changed")
    assert other_budget.published.empty and changed.published.empty
    assert "env.action_repeat" in "".join(notes.collect_warnings(changed))
    with pytest.raises(UserError, match="no steps column"):
        read_comparisons(tmp_path, write_score_file(tmp_path, "method,task,seed,score\nmine,walker-walk,1,5"))


def test_a_sweep_writes_its_figures_and_lists_nonsignificant_pairs(tmp_path, capsys):
    for horizon, base_score in [(3, 100), (12, 110), (6, 800)]:
        for seed in range(5):
            write_run(tmp_path / "runs", f"spr-horizon={horizon}", seed, base_score + 20 * seed)
    report.main([str(tmp_path / "runs"), "--out", str(tmp_path / "report")])
    assert "cannot separate spr-horizon=12 and spr-horizon=3.\n" in capsys.readouterr().out
    for name in ("intervals", "profiles", "sweep-horizon", "curves"):
        assert (tmp_path / f"report/figures/dmc100k-{name}.pdf").read_bytes().startswith(b"%PDF")
    assert (
        "| 140.0 ± 31.6 | **840.0** ± 31.6 | 150.0 ± 31.6 |"
        in (tmp_path / "report/tables/dmc100k-scores.md").read_text()
    )
    page = (tmp_path / "report/report.html").read_text()
    assert page.count("<img") == 4 and not re.search(r'(src|href)="(?!data:|#)', page)


def test_model_errors_are_plotted_with_readable_ticks(tmp_path):
    run_directory = write_run(tmp_path, "mine", 1, 5, task="hopper")
    columns = "env_steps,wall_seconds,error/forward,compounding/forward/1,compounding/forward/2"
    (run_directory.path / "metrics.csv").write_text(f"{columns}\n10,1,1,2,3\n20,2,0.001,0.1,0.2\n")
    [figure] = render_curve_figures(*read_comparisons(tmp_path), {"mine": "black"})
    assert b"Compounding over 2h steps" in figure.svg and b"<!-- 0.01 -->" in figure.svg
    assert b"mathdefault" not in figure.svg


def test_user_supplied_names_are_escaped_in_every_format(tmp_path):
    method, task = r"=cmd|<script>$\frac{&_%#~^[x](y)", "../../os:Up-v0"
    report.main(
        [
            str(write_score_file(tmp_path, f"method,task,seed,score\n{method},{task},1,-2\n")),
            f"--out={tmp_path}/a/b/report",
        ]
    )
    output_directory = tmp_path / "a/b/report"
    assert {path.parent for path in tmp_path.glob("a/**/*.*")} == {
        output_directory,
        output_directory / "tables",
        output_directory / "figures",
    }
    page, [latex], [markdown] = (
        (output_directory / "report.html").read_text(),
        output_directory.glob("tables/*scores.tex"),
        output_directory.glob("tables/*scores.md"),
    )
    assert "<script" not in page and method in html.unescape(page)
    assert (
        r"=cmd\textbar{}\textless{}script\textgreater{}\$\textbackslash{}frac\{\&\_\%\#" in latex.read_text()
    )
    assert r"=cmd\|\<script\>\$\\frac" in markdown.read_text()
    row = next(csv.DictReader((output_directory / "summary.csv").read_text().splitlines()))
    assert (row["method"], row["value"], row["low"]) == (f"'{method}", "-2.0", "")
