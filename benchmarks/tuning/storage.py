"""The directory of a search: its definition, and one JSON file per trial.

Every file is replaced atomically by the one process that holds the lock, so no database is needed.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from benchmarks.config.settings import Settings, flatten_settings
from benchmarks.runs.directory import get_identity_config
from benchmarks.runs.migrations import migrate_settings
from benchmarks.tuning.probing import ProbeResult
from benchmarks.tuning.search import Search
from benchmarks.tuning.space import is_in_space, serialize_value
from benchmarks.tuning.trial import Trial
from datamodules.runtime.errors import UserError
from datamodules.runtime.files import write_text_atomic

FORMAT_VERSION = 1


@dataclass(frozen=True)
class SearchDirectory:
    """``OUT/search.json``, and ``OUT/trial-N/trial.json`` beside each trial's run directories."""

    path: Path

    @property
    def definition_path(self) -> Path:
        return self.path / "search.json"

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the lock of the search, or raise ``UserError`` if another process does."""
        with ExitStack() as cleanup:
            try:
                cleanup.enter_context(FileLock(self.path / ".search.lock", blocking=False))
            except Timeout:
                raise UserError(f"Another process is running the search in {self.path}.") from None
            yield

    def read_probe_result(self, search: Search) -> ProbeResult | None:
        """Return the stored validation of the space, or None. Raise ``UserError`` if ``search`` differs."""
        if not self.definition_path.exists():
            if any(self.path.glob("trial-*/trial.json")):
                raise UserError(f"{self.path} contains trials but no search.json. Choose another --out.")
            return None
        with _report_corruption(self.definition_path):
            stored = _read_document(self.definition_path)
            self._reject_differences(stored["identity"], _get_search_identity(search))
            if not is_in_space(stored["reference_parameters"], search.space):
                raise ValueError("its reference_parameters are outside the search space")
            return ProbeResult(dict(stored["reference_parameters"]), list(stored["float_keys"]))

    def validate_settings(self, configs: list[Settings]) -> None:
        """Raise ``UserError`` if the resolved ``configs`` of the reference point differ from those stored."""
        if self.definition_path.exists():
            with _report_corruption(self.definition_path):
                stored_configs = _read_document(self.definition_path)["reference_configs"]
                for config in configs:
                    stored_config = migrate_settings(stored_configs[config["task"]])
                    self._reject_differences(_get_run_identity(stored_config), _get_run_identity(config))

    def write_definition(self, search: Search, probe_result: ProbeResult, configs: list[Settings]) -> None:
        """Store what :meth:`read_probe_result` and :meth:`validate_settings` compare, unless it exists."""
        if self.read_probe_result(search) is not None:  # another process may have written it meanwhile
            self.validate_settings(configs)
            return
        reference_configs = {config["task"]: config for config in configs}
        definition = {"identity": _get_search_identity(search), **probe_result._asdict()}
        _write_document(self.definition_path, definition | {"reference_configs": reference_configs})

    def read_trials(self, search: Search) -> list[Trial]:
        """Return the trials of ``search`` in the order of their numbers."""
        trials = []
        for path in self.path.glob("trial-*/trial.json"):
            with _report_corruption(path):
                record = _read_document(path)
                curves = {
                    (run["task"], run["seed"]): dict(zip(run["env_steps"], run["returns"], strict=True))
                    for run in record.pop("runs")
                }
                trial = Trial(**record, curves=curves)
                _validate_trial(trial, path.parent.name, search)
                trials.append(trial)
        return sorted(trials, key=lambda trial: trial.number)

    def write_trial(self, trial: Trial) -> None:
        runs = [
            {"task": task, "seed": seed, "env_steps": list(curve), "returns": list(curve.values())}
            for (task, seed), curve in trial.curves.items()
        ]
        record = {name: value for name, value in vars(trial).items() if name != "curves"}
        _write_document(self.path / trial.name / "trial.json", record | {"runs": runs})

    def _reject_differences(self, stored: Settings, requested: Settings) -> None:
        pairs = {key: (stored.get(key), requested.get(key)) for key in stored | requested}
        differences = [
            f"{key}: stored {serialize_value(old)}, requested {serialize_value(new)}"
            for key, (old, new) in pairs.items()
            if serialize_value(old) != serialize_value(new)
        ]
        if differences:
            raise UserError(
                f"{self.path} contains a different search ({'; '.join(differences)}). Choose another --out."
            )


def _validate_trial(trial: Trial, directory_name: str, search: Search) -> None:
    """Raise ``ValueError`` unless ``trial`` belongs to ``search``. Parameters may name a class to import."""
    if trial.name != directory_name:
        raise ValueError(f"it records {trial.name}")
    if trial.parameters.keys() != search.space.keys() or not is_in_space(trial.parameters, search.space):
        raise ValueError("its parameters are outside the search space")
    if trial.state == "finished" and len(trial.get_final_returns()) != search.runs_per_trial:
        raise ValueError("it lacks the returns of a run")


def _get_search_identity(search: Search) -> Settings:
    identity = {"tasks": sorted(search.tasks), "seeds": sorted(search.suite.seeds)}
    return identity | flatten_settings(search.space, "search.space.") | {"search.seed": search.options.seed}


def _get_run_identity(config: Settings) -> Settings:
    return get_identity_config(config) | {"steps": config["steps"]}


def _read_document(path: Path) -> dict[str, Any]:
    document = json.loads(path.read_bytes())
    if (version := document.pop("format")) != FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, and this version reads format {FORMAT_VERSION}.")
    return document


def _write_document(path: Path, document: dict[str, Any]) -> None:
    write_text_atomic(path, json.dumps({"format": FORMAT_VERSION} | document, default=vars) + "\n")


@contextmanager
def _report_corruption(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is corrupt ({error!r:.80}). Restore it, or delete {path.parent}.") from None
