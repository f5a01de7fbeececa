"""The W&B run of a run directory, and the video of the final policy."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.config.lightning_cli import RunCLI
from benchmarks.runs.directory import RunDirectory
from benchmarks.runs.failures import format_cause
from callbacks import MetricsFile
from callbacks.wandb_mirror import WandbMirror, open_wandb_run


@contextmanager
def mirror_to_wandb(
    cli: RunCLI, run_directory: RunDirectory, metrics_file: MetricsFile
) -> Iterator[WandbMirror | None]:
    """Yield the callback that mirrors ``metrics_file``, if any, and log its remaining rows on exit."""
    options = cli.components.logging
    if not options.wandb:
        yield None
        return
    task_directory = run_directory.path.resolve().parent
    group = "/".join(task_directory.parts[1:][-3:])
    config = cli.settings | {"suite": task_directory.parent.parent.name}
    with open_wandb_run(
        run_directory.path,
        options.wandb,
        options.project,
        run_directory.name,
        group,
        config,
        entity=options.entity,
        tags=options.tags,
    ) as wandb_run:
        if wandb_run is None:
            yield None
            return
        mirror = WandbMirror(wandb_run, metrics_file)
        try:
            yield mirror
        finally:
            # A resume may add an evaluation to the last row. It also replaces an offline run entirely.
            is_interrupted = cli.components.checkpoint.received_signal
            may_amend_last_row = is_interrupted and not run_directory.is_finished(cli.datamodule.steps)
            is_last_row_final = wandb_run.offline or not may_amend_last_row
            mirror.log_rows(before_step=math.inf if is_last_row_final else cli.datamodule.env_steps)


def record_video(cli: RunCLI, path: Path, mirror: WandbMirror | None) -> None:
    """Write an episode of the final policy to ``path`` and to ``mirror``. A failure is only a note."""
    datamodule = cli.datamodule
    if mirror:  # first, because a renderer can crash the process
        mirror.log_rows(before_step=math.inf)
    try:
        from benchmarks.runs.video import write_policy_video  # imports imageio-ffmpeg

        write_policy_video(path, cli.model, datamodule.task, datamodule.seed, datamodule.env_steps)
    except Exception as error:
        print(f"note: logging.video failed: {format_cause(error)}", flush=True)
        return
    if mirror:
        mirror.log_video(path, datamodule.env_steps)
