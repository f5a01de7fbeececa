"""The learner in examples/td3.py, which is outside the package, and its preset file."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from benchmarks import evaluate, report, speed, train
from benchmarks.policy import load_policy
from callbacks import Evaluation
from datamodules import ReplayDataModule
from tests.helpers.paths import REPOSITORY_ROOT
from tests.helpers.processes import get_run_fingerprint, read_result, run_command
from tests.helpers.td3_runs import make_small_td3, train_in_float64
from tests.helpers.toys import ToyTask, fit_agent

PRESET_PATH = REPOSITORY_ROOT / "examples/td3.yaml"
SMOKE_OPTIONS = ["--config=configs/smoke.yaml", "--task=pendulum", "--logging.wandb=false", "--threads=1"]


@pytest.mark.parametrize("learns", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_td3_reaches_the_goal_only_by_learning(learns):
    # The best possible mean return is 11.48, and standing still earns 4.
    data, evaluation = ReplayDataModule(ToyTask("steer"), 1200, warmup=100), Evaluation(200, every=None)
    fit_agent(make_small_td3(data.spec, learning_rate=3e-3 * learns), data, evaluation)
    assert evaluation.score > 10 if learns else evaluation.score < 5


def test_td3_is_captured_as_a_graph_with_the_same_weights():
    def train_agent(cuda_graph):
        torch.manual_seed(0)
        data = ReplayDataModule(ToyTask("steer"), 50, warmup=30)
        fit_agent(agent := make_small_td3(data.spec, cuda_graph=cuda_graph), data)
        return agent

    captured_agent = train_agent("emulate")
    acceleration = captured_agent.describe_acceleration()
    assert (acceleration["cuda_graph"], acceleration["fallback_reasons"]) == ("emulate", [])
    torch.testing.assert_close(captured_agent.state_dict(), train_agent(False).state_dict(), rtol=0, atol=0)


def test_stored_run_extends_exactly_and_is_evaluated_without_its_preset_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(PRESET_PATH, "td3.yaml")
    options = [*SMOKE_OPTIONS, "--method=td3.yaml", "--checkpoint.keep=true"]
    assert train.main([*options, "--steps=160", "--out=uninterrupted"]) == 0
    assert train.main([*options, "--steps=120", "--out=extended"]) == 0
    (tmp_path / "td3.yaml").unlink()

    run_directory = tmp_path / "extended/td3/pendulum/seed1"
    assert train.main([f"--config={run_directory}/config.yaml", "--steps=160"]) == 0
    result, expected = read_result(run_directory), read_result(tmp_path / "uninterrupted/td3/pendulum/seed1")
    assert (result["method"], result["resumed_from"], result["updates"]) == ("td3", [120], 80)
    assert (result["weights_sha256"], result["score"]) == (expected["weights_sha256"], expected["score"])

    assert load_policy(run_directory, trust=True).settings["method"] == "td3"
    assert evaluate.main([str(run_directory), "--trust"]) == 0


@pytest.mark.slow
def test_two_ranks_match_single_process_weights(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.helpers.td3_runs", tmp_path], check=True)
    rank_zero_state, rank_one_state = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(rank_zero_state, rank_one_state, rtol=0, atol=0)
    assert rank_zero_state["updates"] == 40
    torch.testing.assert_close(rank_zero_state, train_in_float64(seed=0), rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_launcher_child_matches_train_and_the_report_names_the_method(tmp_path):
    (tmp_path / "study").mkdir()
    shutil.copy(PRESET_PATH, tmp_path / "study")
    (tmp_path / "study/suite.yaml").write_text("methods: [td3.yaml]")
    run_command("run", f"--config={tmp_path}/study/suite.yaml", *SMOKE_OPTIONS, f"--out={tmp_path}/suite")
    assert train.main([*SMOKE_OPTIONS, f"--method={PRESET_PATH}", f"--out={tmp_path}/single"]) == 0
    fingerprints = [
        get_run_fingerprint(tmp_path / name / "td3/pendulum/seed1") for name in ("suite", "single")
    ]
    assert fingerprints[0] == fingerprints[1]

    shutil.rmtree(tmp_path / "study")
    assert report.main([f"{tmp_path}/suite", f"--out={tmp_path}/report"]) == 0
    assert "td3" in next(tmp_path.glob("report/tables/*scores.md")).read_text()


@pytest.mark.slow
def test_speed_times_the_method_under_its_name(tmp_path):
    options = ["--task=pendulum", "--rounds=1", "--seconds=0.1", "--threads=1", "--model.compile=false"]
    assert speed.main([f"--method={PRESET_PATH}", *options, f"--out={tmp_path}/speed.json"]) == 0
    [(name, case)] = json.loads((tmp_path / "speed.json").read_text()).items()
    assert name == "td3/pendulum" and case["flop"] > 0 and case["host_syncs_per_step"] == 1
