"""Tests of which runs and score rows are pooled as seeds of one method."""

import pytest

from benchmarks.config.lightning_cli import resolve_config
from benchmarks.config.presets import apply_presets
from benchmarks.config.settings import merge_settings
from datamodules.runtime.errors import UserError
from tests.helpers.report_inputs import read_comparisons, write_run, write_run_from_settings, write_score_file


def make_settings(method, task):
    return resolve_config(apply_presets({"method": method, "task": task}), workers=None)


def get_scores_by_method(comparison):
    return {method: list(scores) for (method, _), scores in comparison.scores.items()}


def test_different_settings_are_never_pooled_and_a_copy_counts_once(tmp_path):
    write_run(tmp_path / "a", "spr", 1, 100, model={"horizon": 3})
    write_run(tmp_path / "copy", "spr", 1, 100, model={"horizon": 3}, threads=9)
    write_run(tmp_path / "a", "spr", 2, 200, model={"horizon": 6})
    path = write_score_file(tmp_path, "method,task,seed,score\nspr,Cheetah Run,3,300")
    [comparison] = read_comparisons(tmp_path, path)
    assert get_scores_by_method(comparison) == {
        "spr (model.horizon=3)": [100],
        "spr (model.horizon=6)": [200],
        "spr (scores.csv)": [300],
    }


@pytest.mark.parametrize(
    ("method", "tasks"),
    [("spr", ["cheetah-run", "finger-spin", "cartpole-swingup"]), ("curl", ["pong", "hero"])],
)
def test_presets_that_vary_by_task_are_one_method(method, tasks, tmp_path):
    for task in tasks:
        write_run_from_settings(tmp_path, make_settings(method, task), 10)
    [comparison] = read_comparisons(tmp_path)
    assert comparison.methods == list(comparison.aggregates) == [method]


@pytest.mark.parametrize(
    ("key", "value", "other_value"),
    [
        ("model.horizon", 2, 6),
        ("model.learning_rate", 0.0005, "preset"),  # finger-spin's is the constructor's default
        ("env.action_repeat", 8, "preset"),
        ("trainer.precision", "64-true", "32-true"),
        ("model.bfloat16", False, True),
    ],
)
def test_an_override_on_one_task_is_listed_separately(key, value, other_value, tmp_path):
    write_run_from_settings(tmp_path, make_settings("playvirtual", "cheetah-run"), 10)
    write_run_from_settings(
        tmp_path, merge_settings(make_settings("playvirtual", "finger-spin"), {key: value}), 20
    )
    [comparison] = read_comparisons(tmp_path)
    assert get_scores_by_method(comparison) == {
        f"playvirtual ({key}={other_value})": [10],
        f"playvirtual ({key}={value})": [20],
    }
    assert not comparison.aggregates


def test_the_same_override_on_every_task_is_one_method(tmp_path):
    for task in ("cheetah-run", "finger-spin"):  # 4 is the preset of the first task only
        write_run_from_settings(
            tmp_path, merge_settings(make_settings("spr", task), {"env.action_repeat": 4}), 10
        )
    assert read_comparisons(tmp_path)[0].methods == ["spr"]


@pytest.mark.parametrize(
    ("method", "task", "overrides", "is_pooled"),
    [
        ("spr", "pong", {}, False),
        ("rainbow", "pong", {}, True),
        ("spr", "cheetah-run", {}, True),
        ("spr", "cheetah-run", {"agent": "not_installed.Agent"}, False),
        ("spr", "cheetah-run", {"model.objectives.mine.class_path": "not_installed.Loss"}, False),
    ],
)
def test_world_sizes_are_pooled_only_without_batch_norm(method, task, overrides, is_pooled, tmp_path):
    settings = merge_settings(make_settings(method, task), overrides)
    for world_size in (1, 2):
        write_run_from_settings(
            tmp_path, merge_settings(settings, {"seed": world_size, "trainer.devices": world_size}), 9
        )
    name = f"{overrides['agent']}-{method}" if "agent" in overrides else method
    expected = [name] if is_pooled else [f"{name} (trainer.devices={size})" for size in (1, 2)]
    assert read_comparisons(tmp_path)[0].methods == expected


@pytest.mark.parametrize("steps", [100_000, 500_000])
def test_conflicting_copies_of_a_seed_are_rejected_with_both_paths(steps, tmp_path):
    write_run(tmp_path / "first", "spr", 1, 100)
    write_run(tmp_path / "second", "spr", 1, 300, steps=steps)
    with pytest.raises(UserError, match=r"first/spr/cheetah-run/seed1 .*second/spr/cheetah-run/seed1 "):
        read_comparisons(tmp_path)


def test_a_finished_copy_replaces_a_failed_one_and_a_nan_score_is_missing(tmp_path):
    write_run(tmp_path / "first", "spr", 1, 0, status="failed")
    write_run(tmp_path / "second", "spr", 1, 300)
    result_path = write_run(tmp_path / "second", "spr", 2, 777).path / "result.json"
    result_path.write_text(result_path.read_text().replace("777", "NaN"))
    [comparison] = read_comparisons(tmp_path)
    assert get_scores_by_method(comparison) == {"spr": [300]}
    assert [record.status for record in comparison.records] == ["finished", "without a score"]


def test_score_files_are_read_as_one_table(tmp_path):
    paths = [
        write_score_file(tmp_path, f"method,task,seed,score\n{rows}", f"{index}.csv")
        for index, rows in enumerate(["Ours,Maze,1,10", "OURS,maze,1,10\nours,MAZE,2,20", "ours,maze,2,21"])
    ]
    [comparison] = read_comparisons(*paths[:2])
    assert get_scores_by_method(comparison) == {"Ours": [10, 20]}
    with pytest.raises(UserError, match=r"1\.csv, line 3 scores 20.*2\.csv, line 2 scores 21"):
        read_comparisons(*paths)


@pytest.mark.parametrize(
    ("second_result", "method_count"),
    [
        ({"device": "cpu"}, 1),
        ({"device": "cuda", "acceleration": {"bfloat16": False}}, 1),
        ({"device": "cuda", "acceleration": {"bfloat16": True}}, 2),
        ({"device": "cuda"}, 2),
    ],
)
def test_runs_are_separated_by_the_precision_that_they_used(second_result, method_count, tmp_path):
    settings = make_settings("playvirtual", "cheetah-run")
    write_run_from_settings(tmp_path, merge_settings(settings, {"model.bfloat16": False}), 10)
    run_directory = write_run_from_settings(tmp_path, settings | {"seed": 2}, 20)
    run_directory.write_result(run_directory.read_result() | second_result)
    [comparison] = read_comparisons(tmp_path)
    assert len(get_scores_by_method(comparison)) == method_count


def test_demonstrations_split_a_method_only_within_a_task(tmp_path):
    def write_gail_run(directory, task, dataset_id):
        settings = merge_settings(make_settings("gail", task), {"data.demonstrations": dataset_id})
        write_run_from_settings(tmp_path / directory, settings, 10)

    def list_method_names():
        return {method for comparison in read_comparisons(tmp_path) for method, _ in comparison.scores}

    write_gail_run("a", "hopper", "hopper/sac-v0")
    write_gail_run("a", "ant", "ant/sac-v0")
    assert list_method_names() == {"gail"}
    write_gail_run("b", "ant", "ant/sac-v1")
    assert len(list_method_names()) == 3
