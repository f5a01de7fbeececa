"""The records as a DataFrame."""

from benchmarks.reporting.results import load_results
from benchmarks.runs.directory import RunDirectory, record_planned_runs
from tests.helpers.report_inputs import write_run, write_score_file


def test_each_run_is_one_row_and_different_settings_are_different_variants(tmp_path):
    finished = write_run(tmp_path, "mine", 1, 700, steps=500_000, model={"horizon": 3})
    write_run(tmp_path, "mine", 2, 9, steps=500_000, status="failed", model={"horizon": 6})
    record_planned_runs(tmp_path, {RunDirectory(tmp_path / "mine/cheetah-run/seed3"): 500_000})
    path = write_score_file(tmp_path, "method,task,seed,score\ntheirs,my_maze,4,-3")
    results = load_results([tmp_path, path])
    assert results.drop(columns="path").to_csv(index=False).splitlines() == [
        "method,variant,task,seed,steps,score,status",
        "spr,mine,cheetah-run,3,500000,,not started",
        "spr,mine (model.horizon=3),cheetah-run,1,500000,700.0,finished",
        "spr,mine (model.horizon=6),cheetah-run,2,500000,,failed",
        "theirs,theirs,my_maze,4,,-3.0,finished",
    ]
    assert results["path"][1] == str(finished.path) and results["seed"].dtype == int


def test_run_ids_make_all_seeds_strings(tmp_path):
    path = write_score_file(tmp_path, "method,task,seed,score\na,pong,1,2\na,pong,x9k2,3")
    assert list(load_results([path])["seed"]) == ["1", "x9k2"]
