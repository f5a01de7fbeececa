"""Lightning's Trainer options and ``--ckpt_path``, through the commands."""

import csv
import logging
import re
import shutil
import sys

import pytest
import torch

from benchmarks import evaluate, report, train
from benchmarks import run as run_command
from benchmarks.config.settings import merge_settings
from benchmarks.config.trainer_options import STORED_DEFAULTS
from benchmarks.policy import load_policy
from benchmarks.reporting.records import read_records
from benchmarks.runs import training
from benchmarks.runs.directory import RunDirectory
from datamodules.runtime.errors import UserError
from tests.helpers.paths import FORMAT1_FIXTURES
from tests.helpers.processes import read_metrics, read_result, snapshot_directory
from tests.helpers.small_runs import RUN_PARAMETERS, SAC_SMALL_RUN, SLOW_RUN_PARAMETERS

# No return improves on the first by min_delta, so the second evaluation after the warm-up ends the run.
EARLY_STOPPING = [
    "--steps=40",
    "--evaluation.every=12",
    "--trainer.callbacks+=EarlyStopping",
    "--trainer.callbacks.monitor=eval/return",
    "--trainer.callbacks.patience=1",
    "--trainer.callbacks.min_delta=1.0e+9",
]


@pytest.mark.parametrize("run", SLOW_RUN_PARAMETERS)
def test_loggers_profiler_and_model_checkpoint_work_beside_the_run_files(
    run, tmp_path, caplog, capsys, monkeypatch
):
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("lightning"), "propagate", True)
    run_directory = run.train_agent(
        tmp_path,
        "--trainer.logger=[CSVLogger, {class_path: TensorBoardLogger, init_args: {name: board}}]",
        "--trainer.profiler=simple",
        "--trainer.enable_progress_bar=true",
        "--trainer.callbacks+={class_path: ModelCheckpoint, init_args: {every_n_train_steps: 4}}",
        "--trainer.callbacks.save_top_k=-1",
    )
    with (run_directory / "lightning_logs/version_0/metrics.csv").open() as file:
        returns = {
            int(row["step"]): float(row["eval/return"]) for row in csv.DictReader(file) if row["eval/return"]
        }
    assert returns == {run.steps: float(read_metrics(run_directory)[-1]["eval/return"])}
    [events_path] = run_directory.glob("board/version_0/events.out.*")
    assert b"eval/return" in events_path.read_bytes()
    assert "FIT Profiler Report" in caplog.text and "Epoch 0" in capsys.readouterr().out

    checkpoint_path = run_directory / "checkpoints/epoch=0-step=4.ckpt"
    resumed = read_result(run.train_agent(tmp_path / "copy", f"--ckpt_path={checkpoint_path}"))
    assert resumed["resumed_from"] == [24]
    assert resumed["weights_sha256"] == read_result(run_directory)["weights_sha256"]


@pytest.mark.parametrize("run", RUN_PARAMETERS)
def test_limits_stop_a_run_that_then_resumes_exactly(run, tmp_path, capsys):
    run = run._replace(options=f"{run.options} --trainer.precision 64")
    run_directory = run.train_agent(tmp_path, "--trainer.max_steps=3")
    assert "Stopped at 23 steps by trainer.max_steps" in capsys.readouterr().out
    assert torch.load(run_directory / "checkpoint.ckpt")["global_step"] == 3
    run.train_agent(tmp_path, "--trainer.max_time={microseconds: 1}")
    assert "Stopped at 24 steps. Repeat" in capsys.readouterr().out
    assert not any((run_directory / name).exists() for name in ("result.json", "policy.pt", "model.ckpt"))
    assert RunDirectory(run_directory).read_config()["trainer"] == STORED_DEFAULTS | {"precision": "64-true"}

    checkpoint = torch.load(run_directory / "checkpoint.ckpt")
    checkpoint["callbacks"]["SessionTimer"]["time_elapsed"]["train"] = 7200.0  # of earlier invocations
    torch.save(checkpoint, run_directory / "checkpoint.ckpt")
    assert train.main([f"--config={run_directory}/config.yaml", "--trainer.max_time=00:01:00:00"]) == 0
    expected = read_result(run.train_agent(tmp_path / "uninterrupted"))
    assert read_result(run_directory)["weights_sha256"] == expected["weights_sha256"]


@pytest.mark.parametrize("run", RUN_PARAMETERS)
def test_fast_dev_run_updates_and_evaluates_without_writing(run, tmp_path, capsys):
    run.train_agent(tmp_path, "--trainer.fast_dev_run=true", "--logging.wandb=true")
    assert re.search(r"after [1-9]\d* update\(s\) and 1 evaluation", capsys.readouterr().out)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("run", [pytest.param(SAC_SMALL_RUN, id="sac"), *SLOW_RUN_PARAMETERS])
def test_early_stopping_is_final_keeps_the_policy_and_is_not_reported_as_finished(run, tmp_path, capsys):
    run_directory = run.train_agent(tmp_path, *EARLY_STOPPING)
    result = read_result(run_directory)
    assert (result["status"], result["env_steps"]) == ("stopped early", 36)
    assert load_policy(run_directory).has_all_networks
    assert evaluate.main([str(run_directory)]) == 0
    assert f"Scored {result['score']:.4f}" in capsys.readouterr().out
    [record] = read_records([tmp_path])
    assert (record.status, record.score) == ("stopped early", None)

    files = snapshot_directory(run_directory)
    assert run_command.main([*run.get_arguments(tmp_path), *EARLY_STOPPING, "--steps=80"]) == 0
    assert snapshot_directory(run_directory) == files


def test_crash_after_early_stopping_does_not_continue_the_run(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(training, "save_policy", None)
        SAC_SMALL_RUN.train_agent(tmp_path, *EARLY_STOPPING)
    result = read_result(SAC_SMALL_RUN.train_agent(tmp_path, *EARLY_STOPPING))
    assert (result["status"], result["env_steps"], result["resumed_from"]) == ("stopped early", 36, [36])


@pytest.mark.slow
@pytest.mark.parametrize("limit", ["--trainer.max_steps=2", "--trainer.fast_dev_run=true"])
def test_suite_reports_a_limit_as_a_stop_and_finishes_without_it(limit, tmp_path, capsys):
    arguments = SAC_SMALL_RUN.get_arguments(tmp_path)
    assert run_command.main([*arguments, limit]) == 0
    assert "sac/pendulum/seed1: Stopped at" in capsys.readouterr().out
    assert read_result(SAC_SMALL_RUN.train_agent(tmp_path))["status"] == "finished"


def test_ckpt_path_accepts_only_a_full_checkpoint_of_the_same_run(tmp_path, capsys):
    source = SAC_SMALL_RUN.train_agent(tmp_path / "source", "--checkpoint.keep=true")
    checkpoint_path = shutil.move(source / "checkpoint.ckpt", tmp_path)
    rejections = {
        f"--ckpt_path={source}/model.ckpt": "set init_from",
        f"--ckpt_path={source}/missing.ckpt": "is not a file",
        "--seed=2": "seed: stored 1, requested 2",
        "--steps=24": "past steps=24",
    }
    for option, message in rejections.items():
        with pytest.raises(UserError, match=message):
            SAC_SMALL_RUN.train_agent(tmp_path / "out", f"--ckpt_path={checkpoint_path}", option)
    assert not (tmp_path / "out").exists()

    options = [f"--ckpt_path={checkpoint_path}", "--steps=32"]
    SAC_SMALL_RUN.train_agent(tmp_path / "out", *options, "--trainer.max_steps=10")
    assert read_result(SAC_SMALL_RUN.train_agent(tmp_path / "out", *options))["resumed_from"] == [28, 30]
    assert "To start from ckpt_path, choose another --out" in capsys.readouterr().out


@pytest.mark.slow
def test_ckpt_path_accepts_a_checkpoint_of_format_1(tmp_path):
    source = FORMAT1_FIXTURES / "stopped/slbo/pendulum/seed1"
    options = [f"--config={source}/config.yaml", f"--ckpt_path={source}/checkpoint.ckpt", f"--out={tmp_path}"]
    assert train.main(options) == 0
    assert read_result(tmp_path / "slbo/pendulum/seed1")["resumed_from"]


@pytest.mark.slow
def test_report_and_evaluate_import_no_stored_class_path(tmp_path, monkeypatch):
    (tmp_path / "user_classes.py").write_text(
        "from lightning.pytorch import callbacks, loggers\n"
        "class Monitor(callbacks.Callback): ...\nclass Logger(loggers.CSVLogger): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    options = [
        "--trainer.callbacks+=user_classes.Monitor",
        "--trainer.logger=user_classes.Logger",
        f"--trainer.logger.save_dir={tmp_path}/logs",
    ]
    run_directory = SAC_SMALL_RUN.train_agent(tmp_path / "out", *options)
    # A second world size makes the report build the method's agent.
    other = RunDirectory(shutil.copytree(run_directory, run_directory.with_name("seed2")))
    other.write_config(merge_settings(other.read_config(), {"seed": 2, "trainer.devices": 2}))
    del sys.modules["user_classes"]
    assert report.main([f"{tmp_path}/out", f"--out={tmp_path}/report"]) == 0
    assert evaluate.main([str(run_directory)]) == 0
    assert "user_classes" not in sys.modules
