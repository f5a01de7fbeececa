"""Used from Python, the callbacks leave the state of the process unchanged."""

import os
import signal
import sys
from contextlib import nullcontext

import pytest
from lightning import Callback

from callbacks import Checkpoints, Evaluation, Metrics, MetricsFile, Progress, Timesheet
from datamodules import ReplayDataModule
from tests.helpers.toys import ToyTask, fit_agent, make_small_state_agent


def snapshot_global_state():
    handlers = {signal_number: signal.getsignal(signal_number) for signal_number in signal.valid_signals()}
    return handlers, dict(os.environ), sys.stdout, sys.stderr


def raise_callback_error(*_):
    raise RuntimeError("callback error")


@pytest.mark.parametrize(
    ("hook_name", "hook"),
    [
        ("on_train_batch_start", lambda *_: None),
        ("on_train_batch_start", lambda *_: signal.raise_signal(signal.SIGTERM)),
        ("on_train_batch_start", raise_callback_error),
        ("on_fit_start", raise_callback_error),
    ],
    ids=["completed", "stopped", "training error", "start-up error"],
)
def test_fit_restores_signal_handlers_environment_and_streams(hook_name, hook, tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_INTERACTIVE", "1")  # a live progress bar redirects stdout and stderr
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    datamodule = ReplayDataModule(ToyTask("steer"), 10, warmup=5)
    agent = make_small_state_agent("sac", datamodule.spec)
    fault_callback = type("FaultCallback", (Callback,), {hook_name: hook})()
    expected_state = snapshot_global_state()

    callbacks = [Timesheet(), Progress(), Evaluation(1), Metrics(5), fault_callback, Checkpoints()]
    trainer_options = {"default_root_dir": tmp_path, "enable_checkpointing": True}
    with (
        pytest.raises(RuntimeError, match="callback error") if hook is raise_callback_error else nullcontext()
    ):
        fit_agent(
            agent, datamodule, *callbacks, logger=MetricsFile(tmp_path / "metrics.csv"), **trainer_options
        )
    assert snapshot_global_state() == expected_state
