"""Mirrors ``metrics.csv`` to W&B. A W&B failure neither stops a run nor blocks its process from exiting."""

import os
import secrets
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from lightning import Callback, Trainer

from callbacks.loggers import STEP_COLUMN, MetricsFile
from datamodules import get_datamodule
from datamodules.runtime.errors import UserError
from datamodules.runtime.files import write_text_atomic
from datamodules.runtime.profiling import time_phase

WandbMode = Literal[True, "online", "offline"]

DEFAULT_PROJECT = "roundtrip"
TIMEOUT_SECONDS = 20
LIGHTNING_STEP_KEY = "trainer/global_step"
SERVICE_VARIABLE = "WANDB_SERVICE"
"""W&B sets this variable when it starts its service process, and ``wandb.teardown`` removes it."""


def validate_wandb_options(
    mode: WandbMode, project: str, entity: str | None = None, tags: Sequence[str] | None = None
) -> None:
    """Raise ``UserError`` if W&B rejects ``project``, ``entity``, ``tags`` or a ``WANDB_`` variable."""
    import wandb

    try:
        wandb.Settings(**_resolve_options(mode, project, entity, tags))
    except (wandb.Error, ValueError) as error:
        raise UserError(
            "Invalid logging.entity, logging.tags, logging.project or WANDB_ variable: "
            f"{' '.join(str(error).split())}"
        ) from None


def _resolve_options(
    mode: WandbMode, project: str, entity: str | None, tags: Sequence[str] | None
) -> dict[str, Any]:
    """Return W&B settings. An environment variable overrides a default, but not an explicit value."""
    labels = {"entity": entity, "run_tags": tuple(tags or ())}
    return {name: value for name, value in labels.items() if value} | {
        "mode": (os.environ.get("WANDB_MODE") or "online") if mode is True else mode,
        "project": (project == DEFAULT_PROJECT and os.environ.get("WANDB_PROJECT")) or project,
        "init_timeout": os.environ.get("WANDB_INIT_TIMEOUT", TIMEOUT_SECONDS),
        "finish_timeout": os.environ.get("WANDB_FINISH_TIMEOUT", TIMEOUT_SECONDS),
    }


@contextmanager
def report_wandb_errors() -> Iterator[None]:
    """Print any exception as a note, and continue after the block."""
    try:
        yield
    except Exception as error:
        print(f"note: W&B failed, and its copy may be incomplete: {error!r}", flush=True)


@contextmanager
def open_wandb_run(
    directory: Path,
    mode: WandbMode,
    project: str,
    name: str,
    group: str,
    config: dict[str, Any] | None = None,
    entity: str | None = None,
    tags: Sequence[str] | None = None,
) -> Iterator[Any]:
    """Start or resume the W&B run of ``directory``, and finish it on exit. Yield None if it cannot start.

    The run is offline if there is no login or the server does not respond. The caller must log all data
    that the server lacks, because the run replaces the earlier offline runs of ``directory``.
    """
    run, exit_code = None, 1
    had_service = SERVICE_VARIABLE in os.environ
    with report_wandb_errors():
        superseded_directories = list(directory.glob("wandb/offline-run-*"))
        run = _start_run(
            directory,
            _resolve_options(mode, project, entity, tags),
            name=os.environ.get("WANDB_NAME") or name,
            group=os.environ.get("WANDB_RUN_GROUP") or group,
            config=config,
        )
        for path in superseded_directories:  # `wandb sync` would upload each of them at offset 0
            if not run.disabled and not path.samefile(Path(run.dir).parent):
                shutil.rmtree(path)
    try:
        yield run
        exit_code = 0
    finally:
        if run is not None:
            with report_wandb_errors():
                run.finish(exit_code)
        if not had_service and SERVICE_VARIABLE in os.environ:
            # teardown raises SystemExit if the service process has failed.
            with report_wandb_errors(), suppress(SystemExit):
                import wandb

                wandb.teardown()


def _start_run(directory: Path, options: dict[str, Any], **arguments: Any) -> Any:
    import wandb

    id_path = directory / "wandb" / "run_id"
    if not id_path.exists():
        write_text_atomic(id_path, secrets.token_hex(6))
    mode = options.pop("mode")
    settings = wandb.Settings(silent=True, console="off", **options)
    arguments |= {"id": id_path.read_text(), "dir": directory, "settings": settings}
    if mode == "online":
        try:
            if wandb.login(prompt=False, verify=False):
                return wandb.init(mode="online", resume="allow", **arguments)
        except Exception as error:
            print(f"note: W&B is offline for this run: {' '.join(str(error).split())}", flush=True)
            wandb.teardown()  # releases the run id, which the failed call still holds
        mode = "offline"
    return wandb.init(mode=mode, **arguments)


class WandbMirror(Callback):
    """Logs each row of ``metrics.csv`` once, when a checkpoint has made it final.

    A resumed run rewrites the rows after its checkpoint, and W&B's history is append-only.

    Args:
        run: The W&B run.
        metrics_file: The source of the rows.
    """

    def __init__(self, run: Any, metrics_file: MetricsFile) -> None:
        self.run, self.metrics_file = run, metrics_file
        self.checkpoint_step = 0
        self.has_new_checkpoint = False
        self.last_logged_step = -1
        with report_wandb_errors():
            run.define_metric(STEP_COLUMN)
            run.define_metric("*", step_metric=STEP_COLUMN)
            if run.resumed:  # in a run of format 1, W&B's own step counts calls of `log`
                self.last_logged_step = max(run.starting_step - 1, run.summary.get(LIGHTNING_STEP_KEY, -1))

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self.on_save_checkpoint(trainer)

    def on_save_checkpoint(self, trainer: Trainer, *_: Any) -> None:
        self.checkpoint_step, self.has_new_checkpoint = get_datamodule(trainer).env_steps, True

    def on_train_batch_start(self, *_: Any) -> None:
        if self.has_new_checkpoint:  # the checkpoint has been written by now
            self.has_new_checkpoint = False
            # The row at checkpoint_step may still get the result of an interrupted evaluation.
            self.log_rows(before_step=self.checkpoint_step)

    @time_phase("logging")
    def log_rows(self, before_step: float) -> None:
        """Log the rows that W&B lacks and whose environment step is less than ``before_step``."""
        with report_wandb_errors():
            for step, row in self.metrics_file.read_rows().items():
                if self.last_logged_step < step < before_step:
                    values = {name: float(value) for name, value in row.items() if value}
                    self.run.log(
                        values | {STEP_COLUMN: step, LIGHTNING_STEP_KEY: step}, step=step, commit=True
                    )
                    self.last_logged_step = step

    def log_video(self, path: Path, env_steps: int) -> None:
        """Log the MP4 file at ``path`` as ``eval/video``, after the rows up to ``env_steps``."""
        with report_wandb_errors():
            import wandb

            video = wandb.Video(str(path), format="mp4")
            self.run.log({"eval/video": video, STEP_COLUMN: env_steps, LIGHTNING_STEP_KEY: env_steps})
