"""Search the hyperparameters of one method with Optuna. Repeating the command continues the search."""

import sys
from argparse import SUPPRESS
from importlib.util import find_spec
from typing import TYPE_CHECKING

from benchmarks.console import is_help_requested, make_parser, run_command, silence_lightning, suspend_gc
from benchmarks.runs.signals import exit_on_stop_signal

if TYPE_CHECKING:
    from jsonargparse import ArgumentParser

# The options that are merged with the suite's files, and are therefore validated by load_search.
SEARCH_OPTION_HELP = [
    ("config", "FILE", "A suite with a search section. Options override it."),
    (
        "search.space.OPTION",
        "SPACE",
        "Choices, as '[3,6]', or a range, as '{low: 0.01, high: 1, log: true}'.",
    ),
    ("search.trials", "N", "The total number of trials: 30. A larger value extends a search."),
    ("search.seed", "N", "The seed of the sampler: 0."),
    ("search.random_trials", "N", "Trials are sampled at random until N have ended, and then by TPE: 10."),
    ("search.prune", "BOOL", "Whether to stop trials whose evaluations are poor: true."),
    ("search.prune_after", "FRACTION", "The fraction of a run's budget before which it is not pruned: 0.25."),
    ("search.prune_min_trials", "N", "The number of trials that must finish before any is pruned: 5."),
    ("search.prune_percentile", "P", "A trial is pruned below this percentile of the finished trials: 50."),
]


def build_parser() -> "ArgumentParser":
    """Define the command's own options, and list the search options in its help."""
    epilog = "The suite options of `roundtrip run --help` apply too, such as --seeds, --workers and --slurm."
    parser = make_parser("roundtrip tune", __doc__, epilog)
    for key, metavar, help_text in SEARCH_OPTION_HELP:
        parser.add_argument(f"--{key}", default=SUPPRESS, metavar=metavar, help=help_text)
    parser.add_argument("--retry_failed", action="store_true", help="Resume the trials that have failed.")
    parser.add_argument("--dry_run", action="store_true", help="Only validate the search.")
    return parser


@exit_on_stop_signal()
def main(arguments: list[str]) -> int:
    parser = build_parser()
    if is_help_requested(arguments):
        parser.print_help()
        return 0
    if find_spec("optuna") is None:
        print("error: tune requires Optuna: pip install 'roundtrip-rl[tune]'", file=sys.stderr)
        return 2
    with suspend_gc():
        import optuna

        from benchmarks.config.command_line import parse_suite_command
        from benchmarks.launchers.jobs import Run
        from benchmarks.runs.directory import RunDirectory
        from benchmarks.tuning.launchers import make_search_launcher
        from benchmarks.tuning.probing import convert_to_float_ranges, probe_space
        from benchmarks.tuning.scheduler import Scheduler
        from benchmarks.tuning.search import load_search
        from benchmarks.tuning.storage import SearchDirectory
        from benchmarks.tuning.summary import find_most_frequent_cause, summarize_search

    silence_lightning()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    options, command = parse_suite_command(parser, arguments)
    declared_search = load_search(command)
    launcher = make_search_launcher(declared_search)
    directory = SearchDirectory(declared_search.suite.output_directory)
    probe_result = directory.read_probe_result(declared_search) or probe_space(declared_search)
    search = convert_to_float_ranges(declared_search, probe_result.float_keys)

    run_count = search.trial_count * search.runs_per_trial
    worker_count = launcher.count_local_workers(run_count)
    reference_runs = search.validate_parameters(probe_result.reference_parameters, worker_count)
    configs = [run.settings for run in reference_runs]
    directory.validate_settings(configs)
    concurrency = launcher.resolve_concurrency(reference_runs, run_count)
    if search.trial_count < search.options.trials:
        print(f"note: the search space has only {search.trial_count} point(s).")
    print(f"{search.trial_count} trial(s) of {search.runs_per_trial} run(s) in {directory.path}.", flush=True)
    if options.dry_run:
        return 0

    launcher.validate_runs(
        [Run(config, RunDirectory.from_settings(directory.path, config)) for config in configs]
    )
    with directory.acquire_lock():
        directory.write_definition(declared_search, probe_result, configs)
        scheduler = Scheduler(search, concurrency, launcher.is_local, launcher.cancel_run)
        scheduler.resume_trials(options.retry_failed)
        launcher.launch_trials(scheduler)
        if launcher.received_signal:
            print(launcher.interrupt_message)
            return 128 + launcher.received_signal
        if summarize_search(search, scheduler.trials):
            return 0
    cause = find_most_frequent_cause(scheduler.trials)
    print(f"error: The search stopped because every trial failed, most often like {cause}", file=sys.stderr)
    return 1


if __name__ == "__main__":
    run_command(main)
