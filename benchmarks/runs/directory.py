"""The run directory, which holds the settings, checkpoint and result of one run."""

import json
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from benchmarks.config.loading import read_stored_config
from benchmarks.config.settings import Settings, flatten_settings
from benchmarks.config.yaml_io import dump_yaml
from benchmarks.runs.migrations import migrate_settings
from benchmarks.runs.resuming import (
    format_differences,
    inherit_immutable_settings,
    inherit_source_hash,
    require_initial_weights,
    validate_checkpoint_step,
    validate_world_size,
)
from callbacks import Checkpoints
from callbacks.progress import RunStatus
from datamodules.runtime.errors import UserError
from datamodules.runtime.files import write_text_atomic

FORMAT_VERSION = 1

STOPPED_EARLY = "stopped early"
"""The status of a run that ``EarlyStopping`` has ended. It is final, but has not used its budget."""

DEVICE_KEYS = ("model.cuda_graph", "model.bfloat16", "model.compile", "threads", "trainer")
# The agent class determines whether images are flattened, so env.flatten cannot distinguish two runs.
NON_IDENTITY_KEYS = (
    "preset",
    "steps",
    "logging",
    "checkpoint",
    "ckpt_path",
    "env.flatten",
    "init_from",
    *DEVICE_KEYS,
)
TRAINER_IDENTITY_KEYS = ("trainer.precision", "trainer.callbacks", "trainer.min_steps")

PLAN_FILE_NAME = "planned.json"


def get_identity_config(settings: Settings) -> Settings:
    """Return the flattened ``settings`` that identify a run. ``init_from`` is the start of its hash."""
    flat_settings = flatten_settings(settings)
    excluded_prefixes = tuple(f"{key}." for key in NON_IDENTITY_KEYS)
    identity = {
        key: value
        for key, value in flat_settings.items()
        if key in TRAINER_IDENTITY_KEYS or not f"{key}.".startswith(excluded_prefixes)
    }
    if "init_from.path" in flat_settings:
        identity["init_from"] = str(flat_settings.get("init_from.sha256") or "a missing file")[:16]
    return identity


def read_planned_runs(output_directory: Path) -> dict[Path, int]:
    """Return the budget of each run planned in ``output_directory`` whose directory still exists."""
    budgets = _read_json(output_directory / PLAN_FILE_NAME, "delete it") or {}
    return {
        output_directory / name: steps
        for name, steps in budgets.items()
        if (output_directory / name).is_dir()
    }


def record_planned_runs(output_directory: Path, budgets: dict["RunDirectory", int]) -> None:
    """Record ``budgets`` and create the run directories, so that a report can list unstarted runs."""
    with FileLock(output_directory / ".lock"):
        recorded_budgets = read_planned_runs(output_directory)
        for run_directory in budgets:
            if not run_directory.path.exists():
                run_directory.path.mkdir(parents=True)
                run_directory.log_path.touch()  # git and object stores drop empty directories
        updated_budgets = recorded_budgets | {
            run_directory.path: steps for run_directory, steps in budgets.items()
        }
        if updated_budgets != recorded_budgets:
            relative_budgets = {
                str(path.relative_to(output_directory)): steps for path, steps in updated_budgets.items()
            }
            write_text_atomic(output_directory / PLAN_FILE_NAME, json.dumps(relative_budgets, indent=1))


def is_run_config(path: Path) -> bool:
    """Return whether ``path`` is the ``config.yaml`` of a run directory, which may have been renamed."""
    directory = path.resolve().parent
    has_run_files = any((directory / name).exists() for name in (Checkpoints.FILE_NAME, "metrics.csv"))
    return path.name == "config.yaml" and (has_run_files or bool(re.fullmatch(r"seed\d+", directory.name)))


def find_run_directory(settings: Settings, output_directory: Any, config_paths: list[Path]) -> "RunDirectory":
    """Return the directory in which ``train`` runs.

    Without ``output_directory``, a run's own ``config.yaml`` selects the directory that contains it. If
    ``settings`` name another run, such as another seed, that run goes into the same suite.
    """
    if output_directory:
        return RunDirectory.from_settings(Path(str(output_directory)).expanduser(), settings)
    for path in filter(is_run_config, config_paths):
        run_directory = RunDirectory(path.resolve().parent)
        stored_settings = run_directory.read_config()
        if all(stored_settings.get(key) == settings[key] for key in ("method", "variant", "task", "seed")):
            return run_directory
        if run_directory.path.name.startswith("seed"):
            return RunDirectory.from_settings(run_directory.path.parent.parent.parent, settings)
    return RunDirectory.from_settings(Path("runs"), settings)


def _read_json(path: Path, recovery_hint: str) -> dict[str, Any] | None:
    try:
        content = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise UserError(f"{path} is corrupt. Restore it, or {recovery_hint}.")
    return content


def _write_result(path: Path, result: dict[str, Any]) -> None:
    """Write standard JSON, in which a non-finite number is null."""
    finite_result = json.loads(json.dumps({"format": FORMAT_VERSION} | result), parse_constant=lambda _: None)
    write_text_atomic(path, json.dumps(finite_result, indent=1) + "\n")


@dataclass(frozen=True)
class RunDirectory:
    """The directory ``OUT/METHOD/TASK/seedN`` and the files in it."""

    path: Path

    @classmethod
    def from_settings(cls, output_directory: Path, settings: Settings) -> Self:
        name = settings["variant"] or settings["method"]
        if not re.fullmatch(r"\w[\w.,=+\[\]() -]{0,200}", name):
            raise UserError(f"'{name}' is not a valid directory name. Use letters, digits and - _ . , = +")
        return cls(
            output_directory / name / re.sub(r"[:/]", "-", settings["task"]) / f"seed{settings['seed']}"
        )

    @property
    def name(self) -> str:
        return "/".join(self.path.parts[-3:])

    @property
    def config_path(self) -> Path:
        return self.path / "config.yaml"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / Checkpoints.FILE_NAME

    @property
    def log_path(self) -> Path:
        return self.path / "train.log"

    @property
    def video_path(self) -> Path:
        return self.path / "video.mp4"

    @property
    def slurm_job_path(self) -> Path:
        return self.path / "slurm_job"

    @property
    def staging_directory(self) -> Path:
        """The directory for the files of a finished run, until :meth:`commit_result` moves them."""
        return self.path / ".staging"

    def read_config(self) -> Settings:
        """Return the stored settings, migrated to the current options."""
        return migrate_settings(read_stored_config(self.config_path))

    def read_result(self) -> dict[str, Any] | None:
        return _read_json(self.path / "result.json", "delete the run directory to train again")

    def read_result_status(self) -> str | None:
        return (self.read_result() or {}).get("status")

    def is_finished(self, steps: int) -> bool:
        """Return whether a run with the budget ``steps`` has its final result, and needs no training."""
        result = self.read_result()
        if result is not None and result["status"] == STOPPED_EARLY:
            return result["env_steps"] <= steps
        return result is not None and result["status"] == "finished" and result["env_steps"] == steps

    def format_outcome(self) -> str:
        """Describe the final result."""
        result = self.read_result() or {}
        if result["status"] == STOPPED_EARLY:
            return f"{STOPPED_EARLY} at {result['env_steps']:,} steps"
        return f"scored {result['score']:.1f}"

    def validate_and_merge_config(self, settings: Settings) -> Settings:
        """Return ``settings`` merged with the stored values that a resumed run keeps.

        Raises:
            UserError: If the directory contains a different run, or one that cannot end at ``steps``.
        """
        if not self.config_path.exists():
            if self.checkpoint_path.exists() or self.read_result():
                raise UserError(f"{self.path} contains a run but no config.yaml. Choose another --out.")
            require_initial_weights(settings)
            return settings
        stored_settings = self.read_config()
        settings = inherit_source_hash(settings, stored_settings)
        if differences := format_differences(*map(get_identity_config, (stored_settings, settings))):
            raise UserError(
                f"{self.path} contains a run with different settings ({differences}). Choose another --out."
            )

        result, steps = self.read_result(), settings["steps"]
        if (
            result
            and result["status"] in ("finished", STOPPED_EARLY)
            and not self.is_finished(steps)
            and not (result["env_steps"] < steps and self.checkpoint_path.exists())
        ):
            raise UserError(
                f"{self.path} contains a run that finished at {result['env_steps']} steps, not {steps}. "
                "Choose another --out. Only a run trained with --checkpoint.keep true can be extended."
            )
        if not self.is_finished(steps):
            validate_world_size(settings, stored_settings, self.path)
            validate_checkpoint_step(self.checkpoint_path, steps)
            if not self.checkpoint_path.exists():
                require_initial_weights(settings)
        return inherit_immutable_settings(settings, stored_settings)

    def make_lock(self) -> FileLock:
        """Return the lock of the training process. Entering it raises ``Timeout`` if it is held."""
        return FileLock(self.path / ".lock", blocking=False)

    def is_locked(self) -> bool:
        with suppress(Timeout), self.make_lock():
            return False
        return True

    def write_config(self, settings: Settings) -> None:
        write_text_atomic(self.config_path, dump_yaml(settings))

    def write_result(self, result: dict[str, Any]) -> None:
        _write_result(self.path / "result.json", result)

    def commit_result(self, result: dict[str, Any]) -> None:
        """Publish ``result`` together with the files in ``staging_directory``. The caller holds the lock."""
        _write_result(self.staging_directory / "result.json", result)
        self.complete_commit()

    def complete_commit(self) -> None:
        """Publish a staged result and delete temporary files. The caller holds the lock.

        It is idempotent, so a later process completes the commit of one that was killed. ``result.json`` is
        absent while the other files are replaced, so it never describes another ``policy.pt``.
        """
        result_path, staged_result = self.path / "result.json", self.staging_directory / "result.json"
        if staged_result.exists():
            result_path.unlink(missing_ok=True)
            for path in set(self.staging_directory.iterdir()) - {staged_result}:
                path.replace(self.path / path.name)
            staged_result.replace(result_path)
        if not self.staging_directory.exists():
            return
        settings = self.read_config()
        if self.is_finished(settings["steps"]):
            for path in (self.path / "status.json", *self.path.glob("*.partial")):
                path.unlink(missing_ok=True)
            if not settings["checkpoint"]["keep"]:
                self.checkpoint_path.unlink(missing_ok=True)
        shutil.rmtree(self.staging_directory)  # last, because it marks the commit as incomplete

    def delete_failed_result(self) -> None:
        """Delete the result of a failed run, so that its retry counts as unfinished."""
        if self.read_result_status() == "failed":
            (self.path / "result.json").unlink()

    def write_status(self, status: RunStatus) -> None:
        with suppress(OSError):  # only the progress display reads it
            (self.path / "status.json").write_text(json.dumps(status))

    def read_status(self) -> RunStatus | None:
        """Return the progress of the training process, or None if the file is missing or incomplete."""
        with suppress(OSError, ValueError):
            return RunStatus(*json.loads((self.path / "status.json").read_text()))
        return None
