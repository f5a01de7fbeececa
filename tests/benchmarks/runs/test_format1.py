"""Runs stored by release c7819cd (format 1) can be reported, evaluated, resumed and extended."""

import csv
import re
import shutil
from pathlib import Path
from statistics import fmean

import pytest
import torch

from benchmarks import evaluate, report, train
from benchmarks.config.lightning_cli import resolve_config
from benchmarks.config.loading import read_stored_config
from benchmarks.config.settings import flatten_settings
from benchmarks.policy import load_policy
from benchmarks.runs import migrations
from benchmarks.runs.directory import RunDirectory
from benchmarks.runs.migrations import AddedSetting, migrate_settings
from tests.helpers.paths import FORMAT1_FIXTURES
from tests.helpers.processes import read_metrics, read_result

RUNS = [
    "playvirtual/cartpole-swingup/seed1",
    "playvirtual/breakout/seed1",
    "bmpo/hopper/seed1",
    "pets/pendulum/seed1",
    "slbo/pendulum/seed1",
]
parametrize_runs = pytest.mark.parametrize("run", RUNS)


def copy_run(state, run, output_directory):
    return Path(shutil.copytree(FORMAT1_FIXTURES / state / run, output_directory / run))


def test_report_lists_every_stored_score(tmp_path):
    shutil.copytree(FORMAT1_FIXTURES / "finished", tmp_path / "runs")
    assert report.main([f"{tmp_path}/runs", f"--out={tmp_path}/report"]) == 0
    with (tmp_path / "report" / "summary.csv").open() as file:
        summary = list(csv.DictReader(file))
    assert len({(row["suite"], row["method"]) for row in summary}) == len(RUNS)
    raw_means = {row["method"]: float(row["value"]) for row in summary if row["metric"] == "mean"}
    for run in RUNS[2:]:
        stored = read_result(FORMAT1_FIXTURES / "finished" / run)
        assert raw_means[stored["method"]] == pytest.approx(stored["score"], rel=1e-4)


@parametrize_runs
def test_evaluate_reproduces_the_stored_score(run, capsys):
    run_directory = FORMAT1_FIXTURES / "finished" / run
    stored_weights = torch.load(run_directory / "policy.pt", weights_only=True)["weights"]
    torch.testing.assert_close(
        load_policy(run_directory).agent.get_policy_state_dict(), stored_weights, rtol=0, atol=0
    )
    assert evaluate.main([str(run_directory)]) == 0
    score = float(re.search(r"Scored (\S+)", capsys.readouterr().out)[1])
    # Floating-point results differ between CPUs and between renderers.
    assert score == pytest.approx(read_result(run_directory)["score"], rel=0.02)


@parametrize_runs
def test_stopped_run_resumes_to_the_budget(run, tmp_path):
    run_directory, expected = (
        copy_run("stopped", run, tmp_path),
        read_result(FORMAT1_FIXTURES / "finished" / run),
    )
    stored_rows, (method, task, _) = read_metrics(run_directory), run.split("/")
    assert train.main([f"--config={run_directory}/config.yaml"]) == 0
    actual = read_result(run_directory)
    assert (actual["method"], actual["task"], actual["status"]) == (method, task, "finished")
    assert actual["resumed_from"] == [expected["env_steps"] * 3 // 4]
    assert (actual["env_steps"], actual["updates"]) == (expected["env_steps"], expected["updates"])
    for stored_row, row in zip(stored_rows, read_metrics(run_directory)[: len(stored_rows)], strict=True):
        assert stored_row.items() <= row.items()


@parametrize_runs
def test_finished_run_extends_to_a_larger_budget(run, tmp_path):
    run_directory = copy_run("finished", run, tmp_path)
    stored = read_result(run_directory)
    assert train.main([f"--config={run_directory}/config.yaml", f"--steps={2 * stored['env_steps']}"]) == 0
    extended = read_result(run_directory)
    assert (extended["env_steps"], extended["resumed_from"]) == (
        2 * stored["env_steps"],
        [stored["env_steps"]],
    )
    assert extended["updates"] > stored["updates"]
    assert extended["evaluations"][:-1] == stored["evaluations"]
    assert extended["score"] == fmean(extended["evaluations"][-1]["returns"])


@parametrize_runs
def test_every_current_option_is_stored_or_migrated(run):
    migrated = RunDirectory(FORMAT1_FIXTURES / "finished" / run).read_config()
    assert flatten_settings(resolve_config(migrated)).keys() == flatten_settings(migrated).keys()


def test_missing_setting_takes_its_old_value_only_where_it_applies(monkeypatch, tmp_path):
    added_setting = AddedSetting("model.mpc_horizon", 0, sibling_keys=("model.mpc_candidates",))
    monkeypatch.setattr(migrations, "ADDED_SETTINGS", [*migrations.ADDED_SETTINGS, added_setting])
    run_directory = RunDirectory(copy_run("stopped", "bmpo/hopper/seed1", tmp_path))
    settings = run_directory.read_config()
    assert settings["model"]["mpc_horizon"] == 6  # a stored value is kept

    run_directory.config_path.write_text(
        run_directory.config_path.read_text().replace("  mpc_horizon: 6\n", "")
    )
    assert run_directory.read_config()["model"]["mpc_horizon"] == 0
    with pytest.raises(ValueError, match=r"model\.mpc_horizon"):
        run_directory.validate_and_merge_config(settings)
    assert run_directory.validate_and_merge_config(run_directory.read_config())["model"]["mpc_horizon"] == 0
    assert migrate_settings({"seed": 1, "model": {"tau": 1}})["model"] == {"tau": 1}


@parametrize_runs
def test_stored_gymnasium_run_flattens_images_only_if_its_agent_takes_states(run):
    stored = read_stored_config(FORMAT1_FIXTURES / "finished" / run / "config.yaml") | {
        "env": {"clip_rewards": None}
    }
    assert migrate_settings(stored)["env"]["flatten"] is not run.startswith("playvirtual")
