"""Checkpoints from which a run resumes exactly, saved periodically and on a stop signal."""

import math
import pickle
import signal
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from datamodules import get_datamodule, ranks
from datamodules.datamodule import find_datamodule_key
from datamodules.runtime.errors import UserError, validate_range
from datamodules.runtime.files import open_atomic
from datamodules.runtime.profiling import time_phase
from modules.core.trainer_state import is_stopping_early

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)
"""SIGUSR2 is Slurm's time-limit warning, which is sent to every process of the job."""


@contextmanager
def handle_stop_signals(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Install ``handler`` for ``STOP_SIGNALS``, and restore the previous handlers on exit."""
    previous_handlers = {
        signal_number: signal.signal(signal_number, handler) for signal_number in STOP_SIGNALS
    }
    try:
        yield
    finally:
        for signal_number, previous_handler in previous_handlers.items():
            signal.signal(signal_number, previous_handler)


class Checkpoints(Checkpoint):
    """Saves ``checkpoint.ckpt`` in the Trainer's ``default_root_dir``, between two agent steps.

    After Ctrl-C or SIGTERM, the current step completes, a checkpoint is saved and ``fit`` returns. During
    ``fit``, this replaces Lightning's signal handlers, which would interrupt an update or exit with code 0.
    It also saves if ``max_steps``, ``max_time`` or a callback ends the fit before its budget.

    Args:
        every_seconds: The interval between checkpoints, in seconds. The default is 120, or 60 times the
            duration of the last save if that is longer.
        keep: Whether to save a final checkpoint and keep it, so that the run can be extended. None means
            the stored value when a command resumes a run, and false otherwise.
    """

    FILE_NAME = "checkpoint.ckpt"

    def __init__(self, every_seconds: float | None = None, keep: bool | None = None) -> None:
        validate_range(0, every_seconds=every_seconds)
        self.every_seconds, self.keep = every_seconds, keep
        self.received_signal: int | None = None
        self._cleanup = ExitStack()

    def setup(self, trainer: Trainer, agent: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        # Lightning would install its handlers before the evaluation at step 0, and has no public option
        # to disable them.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        self._cleanup.enter_context(handle_stop_signals(self.record_signal))

    def on_train_start(self, trainer: Trainer, agent: LightningModule) -> None:
        self.next_save_time = math.inf
        # Stop before the first step, so that the resumed run repeats an evaluation that was interrupted.
        self._save_if_due(trainer)
        self._schedule_next_save(last_save_seconds=0)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._save_if_due(trainer)

    def teardown(self, trainer: Trainer, agent: LightningModule, stage: str) -> None:
        self._cleanup.close()

    def on_exception(self, *_: Any) -> None:
        self._cleanup.close()

    def record_signal(self, signal_number: int, frame: Any) -> None:
        """Request a save and a stop at the next boundary between agent steps."""
        self.received_signal = signal_number

    def _save_if_due(self, trainer: Trainer) -> None:
        local_flags = [self.received_signal is not None, time.monotonic() >= self.next_save_time]
        should_stop, is_save_due = ranks.all_reduce_any(local_flags, trainer.strategy.root_device)
        datamodule = get_datamodule(trainer)
        is_save_due |= should_stop or is_stopping_early(trainer) or bool(self.keep and datamodule.is_finished)
        if is_save_due and not datamodule.is_dev_run:
            start_time = time.monotonic()
            with time_phase("saving"):
                trainer.save_checkpoint(Path(trainer.default_root_dir) / self.FILE_NAME)
            self._schedule_next_save(last_save_seconds=time.monotonic() - start_time)
        if should_stop:
            trainer.should_stop, trainer.fit_loop.epoch_loop.min_steps = True, None

    def _schedule_next_save(self, last_save_seconds: float) -> None:
        interval_seconds = (
            max(120, 60 * last_save_seconds) if self.every_seconds is None else self.every_seconds
        )
        self.next_save_time = time.monotonic() + interval_seconds


def is_stop_requested(trainer: Trainer) -> bool:
    """Return whether ``trainer`` has a pending stop signal, so that long work can be aborted."""
    return any(
        isinstance(callback, Checkpoints) and callback.received_signal
        for callback in trainer.checkpoint_callbacks
    )


def verify_checkpoint(path: Path) -> None:
    """Raise ``UserError`` unless the checksums in ``path`` match. ``torch.load`` does not check them."""
    try:
        with zipfile.ZipFile(path) as archive:
            is_intact = archive.testzip() is None
    except zipfile.BadZipFile:
        is_intact = False
    if not is_intact:
        raise UserError(f"{path} is corrupt. Restore it, or delete it to restart the run from step 0.")


def read_checkpoint_step(path: Path) -> int | None:
    """Return the environment step in ``path`` without reading its tensors, or None if it is unreadable."""
    try:
        checkpoint = _load_memory_mapped(path)
        return checkpoint[find_datamodule_key(checkpoint)]["env_steps"]
    except (OSError, RuntimeError, ValueError, KeyError, pickle.UnpicklingError):
        return None


def _load_memory_mapped(path: Path) -> dict[str, Any]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


class AtomicIO(TorchCheckpointIO):
    """A Trainer plugin that writes checkpoints atomically, and verifies and memory-maps them on load."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with open_atomic(Path(path)) as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        verify_checkpoint(path)
        return _load_memory_mapped(path)
