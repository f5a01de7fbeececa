"""The real W&B client against a server on loopback."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
import wandb

from benchmarks import run, train
from callbacks.wandb_mirror import open_wandb_run
from datamodules import GymTask
from datamodules.runtime.errors import UserError
from tests.helpers.faults import SIGNAL_INJECTOR, SLOW_CALLBACK
from tests.helpers.processes import (
    SAC_RUN,
    SMALL_SAC,
    has_reached_step,
    read_metrics,
    read_result,
    run_command,
    start_command,
    wait_until,
)
from tests.helpers.wandb_server import wandb_server  # noqa: F401


@pytest.fixture
def server(wandb_server):  # noqa: F811
    wandb.teardown()  # the client caches its environment variables
    yield wandb_server
    wandb.teardown()


@pytest.fixture
def arguments(tmp_path):
    return [*SMALL_SAC, "--logging.wandb=true", "--logging.every=10", f"--out={tmp_path}"]


def assert_history_equals_metrics(server, run_directory):
    expected = [
        {name: float(value) for name, value in row.items() if value} for row in read_metrics(run_directory)
    ]
    history = server.get_history()
    assert [row.pop("trainer/global_step") for row in history] == [row["env_steps"] for row in expected]
    assert [{name: row[name] for name in row if not name.startswith("_")} for row in history] == expected


def sync_runs(run_directory, *options):
    command = [sys.executable, "-m", "wandb", "sync", *options, "wandb"]
    subprocess.run(command, cwd=run_directory, check=True, timeout=120)


def test_online_run_uses_environment_variables_and_environment_steps(
    server, arguments, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_PROJECT", "thesis")
    monkeypatch.setenv("WANDB_RUN_GROUP", "chapter-2")
    monkeypatch.setenv("FAULT", "on_train_batch_start:40:SIGTERM")  # interrupts the evaluation at step 40
    assert train.main([*arguments, SIGNAL_INJECTOR]) == 143
    assert train.main([*arguments, SIGNAL_INJECTOR]) == 0

    assert_history_equals_metrics(server, tmp_path / SAC_RUN)
    [stored_run] = server.runs.values()
    assert (stored_run["project"], stored_run["groupName"]) == ("thesis", "chapter-2")
    # The keys are protobuf field numbers: 1 is the name, 2 the glob, 5 the 1-based index of the x-axis.
    definitions = json.loads(stored_run["config"])["_wandb"]["value"]["m"]
    assert {definitions[metric["5"] - 1]["1"] for metric in definitions if "5" in metric} == {"env_steps"}


@pytest.mark.slow
def test_run_has_its_entity_tags_and_video(server, arguments, tmp_path):
    labels = ["--logging.entity=lab", "--logging.tags=[ablation,'1.10']"]
    hopper = ["--task=hopper", "--logging.video=true"]
    assert train.main([*arguments, *labels, *hopper]) == 0
    [stored_run] = server.runs.values()
    assert (stored_run["entity"], stored_run["tags"]) == ("lab", ["ablation", "1.10"])
    *rows, video_row = server.get_history()
    assert (len(rows), video_row["env_steps"]) == (len(read_metrics(tmp_path / "sac/hopper/seed1")), 60)
    assert video_row["eval/video"]["size"] == (tmp_path / "sac/hopper/seed1/video.mp4").stat().st_size > 0


def test_video_failure_keeps_the_result(tmp_path, capsys, monkeypatch):
    def fail_rendering(_):
        raise RuntimeError("no renderer")

    monkeypatch.setattr(GymTask, "make_render_env", fail_rendering)
    assert train.main([*SMALL_SAC, "--logging.video=true", f"--out={tmp_path}"]) == 0
    assert "note: logging.video failed: RuntimeError: no renderer" in capsys.readouterr().out
    assert read_result(tmp_path / SAC_RUN)["status"] == "finished"


def test_open_wandb_run_restores_environment_variables(server, tmp_path):
    expected_environment = dict(os.environ)
    with open_wandb_run(tmp_path, "online", "project", "name", "group") as wandb_run:
        assert not wandb_run.offline
    assert dict(os.environ) == expected_environment


@pytest.mark.parametrize("command", [train, run])
@pytest.mark.parametrize(
    ("options", "variables"),
    [(["--logging.project=team/rt"], {}), ([], {"WANDB_PROJECT": "a:b"}), ([], {"WANDB_MODE": "of"})],
)
def test_invalid_option_is_rejected(command, options, variables, server, arguments, tmp_path, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=r"logging\.project or WANDB_ variable"):
        command.main([*arguments, *options])
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_offline_sessions_sync_as_one_history(server, arguments, tmp_path, monkeypatch):
    arguments += ["--logging.wandb=offline", SIGNAL_INJECTOR]
    for step in (15, 40, 52):
        monkeypatch.setenv("FAULT", f"on_train_batch_start:{step}:SIGTERM")
        assert train.main(arguments) == 143
    assert train.main(arguments) == 0
    assert not server.runs
    sync_runs(tmp_path / SAC_RUN)
    assert_history_equals_metrics(server, tmp_path / SAC_RUN)


@pytest.mark.slow
def test_outage_at_the_start_trains_offline(server, arguments, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_INIT_TIMEOUT", "3")
    server.is_available = False
    assert "W&B is offline for this run" in run_command("train", *arguments)
    server.is_available = True
    sync_runs(tmp_path / SAC_RUN)
    assert_history_equals_metrics(server, tmp_path / SAC_RUN)


@pytest.mark.slow
def test_crash_and_online_resume_give_one_history(server, arguments, tmp_path):
    arguments += [SLOW_CALLBACK, "--steps=100", "--logging.every=2"]
    run_directory = tmp_path / SAC_RUN
    for step, signal_number in [(10, signal.SIGTERM), (90, signal.SIGKILL)]:
        process = start_command("train", *arguments)
        wait_until(has_reached_step(run_directory, step), process)
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(signal_number)
        process.communicate()
        psutil.wait_procs(descendants, timeout=30)
    assert server.get_history()
    run_command("train", *arguments)
    assert_history_equals_metrics(server, run_directory)


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["outage", "service killed"])
def test_failure_during_training_does_not_prevent_the_exit(fault, server, arguments, tmp_path):
    process = start_command("train", *arguments, SLOW_CALLBACK, "--checkpoint.every_seconds=1")
    wait_until(has_reached_step(tmp_path / SAC_RUN, 20), process)
    if fault == "outage":
        server.is_available = False
    else:
        [service] = psutil.Process(process.pid).children()
        service.kill()
    output = process.communicate(timeout=180)[0]
    assert process.returncode == 0, output
    assert read_result(tmp_path / SAC_RUN)["status"] == "finished"
    if fault == "outage":
        server.is_available = True
        sync_runs(tmp_path / SAC_RUN, "--include-online")
        assert_history_equals_metrics(server, tmp_path / SAC_RUN)
