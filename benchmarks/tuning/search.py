"""A search: a suite with one method, and its ``search`` section."""

from collections import Counter
from dataclasses import dataclass, fields, replace
from typing import Any

from benchmarks.config.command_line import CommandLine
from benchmarks.config.lightning_cli import ValidatedRun, validate_configs
from benchmarks.config.settings import SUITE_OPTIONS, Settings, flatten_settings
from benchmarks.config.suite import Suite, load_suite
from benchmarks.runs.preflight import validate_run
from benchmarks.tuning.space import Parameters, Space, apply_parameters, count_points, parse_space
from datamodules.runtime.errors import UserError, make_unknown_name_error, validate_range

MAX_TRIALS = 100_000


@dataclass(frozen=True)
class SearchOptions:
    """The keys of the ``search`` section, except ``space``. ``roundtrip tune --help`` describes them."""

    trials: int = 30
    seed: int = 0
    random_trials: int = 10
    prune: bool = True
    prune_after: float = 0.25
    prune_min_trials: int = 5
    prune_percentile: float = 50.0


OPTION_RANGES = {
    "trials": (1, MAX_TRIALS),
    "seed": (0, 2**32 - 1),
    "random_trials": (1, MAX_TRIALS),
    "prune_after": (0, 1),
    "prune_min_trials": (1, MAX_TRIALS),
    "prune_percentile": (0, 100),
}


@dataclass(frozen=True)
class Search:
    """The ``space`` and ``options`` of a search, and its ``suite``, which has one config per task."""

    suite: Suite
    space: Space
    options: SearchOptions

    @property
    def tasks(self) -> list[str]:
        return [config["task"] for config in self.suite.run_configs]

    @property
    def runs_per_trial(self) -> int:
        return len(self.tasks) * len(self.suite.seeds)

    @property
    def trial_count(self) -> int:
        """``options.trials``, or the number of points of ``space`` if that is smaller."""
        return int(min(self.options.trials, count_points(self.space)))

    def make_configs(self, parameters: Parameters) -> list[Settings]:
        """Return the settings of each task, overridden by ``parameters``."""
        return [apply_parameters(config, parameters) for config in self.suite.run_configs]

    def validate_parameters(self, parameters: Parameters, worker_count: int | None) -> list[ValidatedRun]:
        """Return the run of each task with ``parameters``, or raise the cause of their invalidity.

        ``worker_count`` runs must fit on this machine. It is None if the runs are remote.
        """
        runs = validate_configs(self.make_configs(parameters), [*SUITE_OPTIONS, "search"], worker_count)
        for run in runs:
            validate_run(run, is_local=worker_count is not None)
        return runs


def load_search(command: CommandLine) -> Search:
    """Load the suite of ``command`` and parse its ``search`` section, or raise ``UserError``."""
    suite = load_suite(command)
    # The suite's layers merge the section as they merge any run option.
    section, *other_sections = [config.get("search") for config in suite.run_configs]
    if any(other != section for other in other_sections):
        raise UserError("search must be at the top level of the suite, not in only or variants.")
    if not isinstance(section, dict):
        raise UserError(
            "The suite has no search section. Add one: search: {space: {model.tau: [0.005, 0.01]}}"
        )
    task, config_count = Counter(config["task"] for config in suite.run_configs).most_common(1)[0]
    if config_count > 1:
        raise UserError(
            f"A search tunes one method, but the suite has {config_count} methods, variants or grid points "
            f"on {task}. Select one with --methods or --variants, and move any grid into search.space."
        )
    options = _parse_options({key: value for key, value in section.items() if key != "space"})
    space = parse_space(section.get("space"))
    if overridden_keys := space.keys() & flatten_settings(command.options).keys():
        raise UserError(f"The search varies {min(overridden_keys)}, so the command line cannot set it.")
    configs = [
        {key: value for key, value in config.items() if key != "search"} for config in suite.run_configs
    ]
    return Search(replace(suite, run_configs=configs), space, options)


def _parse_options(section: dict[str, Any]) -> SearchOptions:
    default_types = {field.name: type(field.default) for field in fields(SearchOptions)}
    for name, value in section.items():
        if name not in default_types:
            valid_names = [f"search.{valid_name}" for valid_name in (*default_types, "space")]
            raise make_unknown_name_error("option", f"search.{name}", valid_names)
        expected_type = default_types[name]
        is_number = type(value) is int or isinstance(value, float)
        if not (is_number if expected_type is float else type(value) is expected_type):
            raise UserError(f"search.{name} must be {expected_type.__name__}, not {value!r:.80}.")
        if name in OPTION_RANGES:
            validate_range(*OPTION_RANGES[name], **{f"search.{name}": value})
    return SearchOptions(**section)
