"""The options that select, order, name and scale the contents of a report."""

import subprocess
import sys

import pytest

from benchmarks.reporting import notes, score_tables
from benchmarks.reporting.document import make_summary_rows, write_report
from benchmarks.reporting.options import ReportOptions
from datamodules.runtime.errors import UserError
from tests.helpers.report_inputs import read_comparisons, write_run, write_scores

METHODS = ["curl", "ours", "spr-k=3", "spr-k=12"]


@pytest.fixture
def score_file(tmp_path):
    return write_scores(
        tmp_path, {(method, "pong"): [index, index + 0.5] for index, method in enumerate(METHODS)}
    )


def test_importing_the_options_loads_no_third_party_library():
    code = "import sys, benchmarks.reporting.options; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "pandas", "matplotlib", "numpy"} & set(modules)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, METHODS),
        ({"methods": ["ours", "curl"]}, ["ours", "curl"]),
        ({"methods": ["*", "ours"]}, ["curl", "spr-k=3", "spr-k=12", "ours"]),
        ({"methods": ["spr-*", "curl"], "exclude": ["*=3"]}, ["spr-k=12", "curl"]),
    ],
)
def test_methods_are_filtered_and_ordered(options, expected, score_file):
    [comparison] = read_comparisons(score_file, published=[], **options)
    assert score_tables.make_scores_table(comparison).header == ["Task", *expected]
    assert list(comparison.aggregates) == expected
    assert comparison.report_pair_count == len(expected) * (len(expected) - 1) / 2
    assert ("Omitted by" in "".join(notes.collect_warnings(comparison))) == (len(expected) < len(METHODS))


def test_a_name_applies_to_every_configuration_of_a_method(tmp_path):
    for seed, horizon in enumerate([3, 6]):
        write_run(tmp_path, "spr", seed, 100, model={"horizon": horizon})
    write_run(tmp_path / "first", "other", 1, 100)
    write_run(tmp_path / "second", "other", 1, 200)  # a conflict in an excluded method is not an error
    names = {"spr": "SPR", "spr (model.horizon=6)": "Long"}
    [comparison] = read_comparisons(tmp_path, methods=["spr"], names=names)
    assert list(map(comparison.get_label, comparison.methods)) == ["SPR (model.horizon=3)", "Long"]
    [comparison] = read_comparisons(tmp_path, methods=["spr"], names={"sp*": "A"})
    assert comparison.get_label(comparison.methods[0]) == "A (model.horizon=3)"


def test_display_names_appear_in_tables_and_figures_but_not_in_the_summary(score_file, tmp_path):
    options = ReportOptions(methods=["curl", "ours"], names={"ours": "Mine", "pong": "Pong!"})
    [section], summary_rows = write_report([score_file], tmp_path / "report", options)
    header, rows = section.format_own_scores()
    assert (header, rows[0][0]) == (["Task", "curl", "Mine"], "Pong!")
    assert all("ours" not in str(table.rows_with_header) for table in section.tables)
    assert all(b"<!-- Mine -->" in figure.svg for figure in section.figures)
    assert {row[1] for row in summary_rows} == {"curl", "ours"}


def test_published_columns_are_filtered_and_ordered(score_file):
    [comparison] = read_comparisons(score_file, methods=["ours"], published=["SPR", "Human"])
    assert score_tables.make_scores_table(comparison).header == ["Task", "SPR (published)", "Human", "ours"]


@pytest.mark.parametrize(
    ("task", "score", "scale", "expected"),
    [
        ("pong", -3.05, "fraction", "0.500"),
        ("pong", -3.05, "paper", "50.0"),
        ("cheetah-run", 640, "fraction", "0.640"),
        ("cheetah-run", 640, "paper", "640.0"),
    ],
)
def test_score_and_aggregate_tables_share_one_scale(task, score, scale, expected, tmp_path):
    path = write_scores(tmp_path, {("ours", task): [score]})
    [comparison] = read_comparisons(path, scale=scale)
    scores, aggregates = score_tables.make_score_tables(comparison)
    assert str(scores.rows[-2][-1]) == str(aggregates.rows[0][1]) == expected
    assert make_summary_rows([comparison]) == make_summary_rows(read_comparisons(path))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"methods": ["crul"]}, "entry of methods 'crul'. Did you mean 'curl'"),
        ({"exclude": ["our"]}, "entry of exclude 'our'. Did you mean 'ours'"),
        ({"published": ["drq"]}, "Did you mean 'DrQ'"),
        ({"names": {"pnog": "Pong"}}, "key of names 'pnog'. Did you mean 'pong'"),
        ({"names": {"ours": "curl"}}, "'curl' and 'ours' the same display name"),
        ({"names": {"ours": " "}}, "non-empty strings"),
        ({"exclude": ["*"]}, "removes every method"),
        ({"methods": "ours"}, "must be a list"),
        ({"bold": "best"}, "one of all, own, none"),
        ({"scale": "percent"}, "one of fraction, paper"),
        ({"score_ranges": {"hopper": (5, 5)}}, "low < high"),
        ({"score_ranges": {"pong": (0, 5)}}, "MuJoCo task in score_ranges 'pong'"),
    ],
)
def test_invalid_options_are_rejected_before_anything_is_written(options, message, score_file, tmp_path):
    with pytest.raises(UserError, match=message):
        write_report([score_file], tmp_path / "report", ReportOptions(**options))
    assert not (tmp_path / "report").exists()
