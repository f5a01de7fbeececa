"""Published scores: their credits, the protocol of each method, and the reproduction table."""

import pytest

from benchmarks.config.lightning_cli import resolve_config
from benchmarks.config.presets import apply_presets
from benchmarks.config.settings import merge_settings
from benchmarks.reporting import notes, score_tables
from benchmarks.reporting.published import load_published_scores
from tests.helpers.report_inputs import read_comparisons, write_run, write_run_from_settings, write_scores

SMALL_FRAMES = {"env.image_size": 64, "env.frame_stack": 1}


def get_protocol_warnings(comparison):
    return [warning for warning in notes.collect_warnings(comparison) if "protocol" in warning]


def write_world_model_runs(directory, **overrides):
    write_run(directory, "spr", 1, 500)
    write_run(directory, "planet", 1, 100, method="planet", **SMALL_FRAMES)
    write_run(directory, "dreamer", 1, 200, method="dreamer", **SMALL_FRAMES | {"env.action_repeat": 2})
    for task, action_repeat in ("cheetah-run", 4), ("finger-spin", 1):
        settings = SMALL_FRAMES | {"env.action_repeat": action_repeat} | overrides
        write_run(directory, "slac", 1, 300, task=task, method="slac", **settings)


def test_runs_that_follow_their_own_protocols_keep_the_published_scores(tmp_path):
    write_world_model_runs(tmp_path)
    [comparison] = read_comparisons(tmp_path)
    assert {"PlaNet", "SLAC", "SLAC-official", "MLR"} <= set(comparison.published["method"])
    assert get_protocol_warnings(comparison) == [
        "Some methods have their own protocol, which differs from the benchmark's. "
        "For dreamer: env.action_repeat=2, env.frame_stack=1, env.image_size=64. "
        "For planet: env.frame_stack=1, env.image_size=64. "
        "For slac: env.action_repeat=1 (finger-spin), env.frame_stack=1, env.image_size=64."
    ]


@pytest.mark.parametrize(
    ("key", "value"), [("env.action_repeat", 4), ("env.image_size", 100), ("evaluation.episodes", 1)]
)
def test_a_run_that_violates_its_own_protocol_hides_the_published_scores(key, value, tmp_path):
    write_world_model_runs(tmp_path, **{key: value})
    [comparison] = read_comparisons(tmp_path)
    assert comparison.published.empty and score_tables.make_reproduction_table(comparison) is None
    assert list(comparison.protocol_deviations.values()) == [[key]]
    assert "omitted" in get_protocol_warnings(comparison)[0]


@pytest.mark.parametrize(
    ("names", "is_comparable"),
    [
        ({"method": "spr"}, False),
        ({"method": "mine", "preset": [{"method": "mine", "extends": "planet"}]}, True),
        (
            {
                "method": "mine",
                "preset": [{"method": "mine", "extends": "spr", "tasks": {"*": SMALL_FRAMES}}],
            },
            False,
        ),
        ({"method": "mine", "preset": [{"method": "mine", "protocol": {"env.image_size": 64}}]}, False),
        (
            {
                "method": "mine",
                "preset": [{"method": "mine", "protocol": {"env": {"image_size": [64], "frame_stack": [1]}}}],
            },
            True,
        ),
    ],
)
def test_the_protocol_is_that_of_the_preset_and_not_of_the_name(names, is_comparable, tmp_path):
    write_run(tmp_path, "planet", 1, 100, **SMALL_FRAMES | names)
    [comparison] = read_comparisons(tmp_path)
    assert comparison.published.empty != is_comparable
    assert ("own protocol" in "".join(get_protocol_warnings(comparison))) == is_comparable


def test_an_atari_option_that_no_protocol_names_must_have_its_default(tmp_path):
    simple, der = (
        resolve_config(apply_presets({"method": name, "task": "pong"})) for name in ("simple", "der")
    )
    for settings in simple, der:
        write_run_from_settings(tmp_path / "own", settings, 5)
    [comparison] = read_comparisons(tmp_path / "own")
    [warning] = get_protocol_warnings(comparison)
    assert not comparison.published.empty and "For simple: " in warning and "env.grayscale=false" in warning
    write_run_from_settings(tmp_path / "changed", merge_settings(der, {"env.max_noops": 8}), 5)
    assert read_comparisons(tmp_path / "changed")[0].protocol_deviations == {"der": ["env.max_noops"]}


def test_each_method_is_compared_with_its_columns_on_their_common_tasks(tmp_path):
    for task, score in ("cheetah-run", 300), ("reacher-easy", 500):
        write_run(tmp_path, "slac", 1, score, task=task, method="slac", **SMALL_FRAMES)
        write_run(tmp_path, "mine", 1, score, task=task)
    table = score_tables.make_reproduction_table(*read_comparisons(tmp_path, scale="paper"))
    assert [list(map(str, row)) for row in table.rows] == [
        ["slac", "SLAC", "1", "300.0", "319.0"],  # the talk has no score on reacher-easy
        ["slac", "SLAC-official", "2", "400.0", "360.5"],
    ]
    assert "SLAC: from Yu et al." in table.caption
    assert "SLAC-official: from the runs released by Lee et al." in table.caption


def test_the_caption_credits_only_the_selected_columns(tmp_path):
    path = write_scores(tmp_path, {("bbf", "pong"): [5], ("bbf_rr8", "pong"): [6]})
    [comparison] = read_comparisons(path, published=["BBF*"])
    table = score_tables.make_scores_table(comparison)
    assert list(map(str, table.rows[0])) == ["pong", "14", "16", "5.0", "6.0"]
    assert (
        "BBF-RR2, BBF-RR8: from the runs released by Schwarzer" in table.caption and "Yu" not in table.caption
    )
    rows = score_tables.make_reproduction_table(comparison).rows
    assert [row[:2] for row in rows] == [["bbf", "BBF-RR2"], ["bbf_rr8", "BBF-RR8"]]


def test_the_added_sources_cover_their_benchmarks():
    scores = load_published_scores()
    assert scores.query("method == 'MLR'")["mean"].median() == 836  # as its authors state
    task_counts = scores.groupby(["method", "env_steps"])["task"].nunique()
    assert set(task_counts[["BBF-RR2", "BBF-RR8"]]) == {26}
    assert task_counts[["SLAC-official", "Dreamer-official", "MLR"]].tolist() == [6] * 5
