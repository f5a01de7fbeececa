"""Run methods × tasks × seeds, and generate their report. Repeating the command resumes unfinished runs."""

from argparse import SUPPRESS
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from benchmarks.console import is_help_requested, make_parser, run_command, silence_lightning, suspend_gc
from benchmarks.report import generate_report
from benchmarks.runs.signals import exit_on_stop_signal

if TYPE_CHECKING:
    from jsonargparse import ArgumentParser

    from benchmarks.config.suite import Suite
    from benchmarks.launchers.jobs import Run
    from benchmarks.launchers.protocol import Launcher
    from benchmarks.runs.directory import RunDirectory

# The options that are merged with the suite's files, and are therefore validated by load_suite.
SUITE_OPTION_HELP = [
    ("config", "FILE", "A suite. Later files override earlier ones, and options override all files."),
    ("methods", "LIST", "The methods, such as '[playvirtual,spr]', or 'all' for all that support each task."),
    (
        "tasks",
        "LIST",
        "The tasks, such as '[pong,hopper]'. 'dmc', 'atari' and 'mujoco' are the papers' sets.",
    ),
    ("seeds", "LIST", "The seeds, such as '[1,2]'."),
    ("variants", "LIST", "Run only these variants of the suite."),
    ("grid.OPTION", "LIST", "Run each value of an option, as in --grid.model.horizon '[3,6]'."),
    ("steps", "N", "The budget of each run, in environment steps."),
    ("out", "DIR", "Run directories are DIR/METHOD/TASK/seedN. By default DIR is runs/SUITE."),
    ("workers", "N", "Concurrent runs, distributed over the GPUs or cores. 'auto' maximizes them, with MPS."),
    ("slurm", "true", "Submit a Slurm job array. Any subkey, such as --slurm.partition NAME, implies it."),
]


class SuiteOutcome(NamedTuple):
    """The command's exit code, the directories of all runs, and the cause of each failure by run name."""

    exit_code: int
    run_paths: list[Path]
    failure_causes: dict[str, str]


def build_parser() -> "ArgumentParser":
    """Define the command's own options, and list the suite options in its help."""
    epilog = "Every option of `roundtrip train --help` applies to each run, as in --model.batch_size 256."
    parser = make_parser("roundtrip run", __doc__, epilog)
    add = parser.add_argument
    for key, metavar, help_text in SUITE_OPTION_HELP:
        add(f"--{key}", default=SUPPRESS, metavar=metavar, help=help_text)
    add("--dry_run", action="store_true", help="Only validate the runs, and list their memory and disk use.")
    add("--speed", type=str, metavar="FILE", help="With --dry_run, estimate hours from `speed --out FILE`.")
    return parser


@exit_on_stop_signal()
def main(arguments: list[str]) -> int:
    if is_help_requested(arguments):
        build_parser().print_help()
        return 0
    return execute_suite(arguments).exit_code


def execute_suite(arguments: list[str], is_single_run: bool = False) -> SuiteOutcome:
    """Validate and train the suite of ``arguments``. If ``is_single_run``, require one run and no report."""
    parser = build_parser()
    with suspend_gc():
        from benchmarks.config.command_line import parse_suite_command
        from benchmarks.config.hardware import Hardware
        from benchmarks.config.lightning_cli import validate_configs
        from benchmarks.config.settings import SUITE_OPTIONS
        from benchmarks.config.suite import load_suite
        from benchmarks.launchers.factory import make_launcher
        from benchmarks.launchers.jobs import Run
        from benchmarks.profiling.estimates import estimate_resources, format_estimates, read_timings
        from benchmarks.runs.directory import RunDirectory
        from benchmarks.runs.preflight import validate_run
        from datamodules.runtime.errors import UserError

    silence_lightning()
    options, command = parse_suite_command(parser, arguments)
    if options.speed and not options.dry_run:
        raise UserError("--speed requires --dry_run, whose hours it estimates.")
    timings = read_timings(Path(options.speed).expanduser()) if options.speed else []
    suite = load_suite(command)
    _reject_search_section(suite)
    launcher = make_launcher(suite)
    run_count = len(suite.run_configs) * len(suite.seeds)
    if is_single_run and run_count > 1:
        raise UserError(f"run_training trains one run, but its options define {run_count}. Use run_suite.")
    worker_count = launcher.count_local_workers(run_count)
    validated_runs = validate_configs(suite.run_configs, [*SUITE_OPTIONS, *vars(options)], worker_count)
    concurrency = launcher.resolve_concurrency(validated_runs, run_count)
    configs = [validated_run.settings for validated_run in validated_runs]
    # Seeds vary slowest, so that a suite that is stopped early has covered every task.
    seeded_configs = [config | {"seed": seed} for seed in suite.seeds for config in configs]
    runs = [
        Run(config, RunDirectory.from_settings(suite.output_directory, config)) for config in seeded_configs
    ]
    for run in runs:
        run.run_directory.validate_and_merge_config(run.settings)
    finished = {run.run_directory for run in runs if run.run_directory.is_finished(run.settings["steps"])}
    unfinished = [run for run in runs if run.run_directory not in finished]
    for index, validated_run in enumerate(validated_runs):
        if any(run.run_directory not in finished for run in runs[index :: len(validated_runs)]):
            validate_run(validated_run, launcher.is_local)

    _print_finished_count(finished, len(runs), suite.output_directory)
    is_on_cpu = launcher.is_local and Hardware(configs[0]["trainer"]["accelerator"]).device_type == "cpu"
    if suite.paper_scale and unfinished and is_on_cpu:
        print(
            "On a CPU this suite takes days per run. configs/quickstart.yaml learns in minutes.", flush=True
        )
    if options.dry_run:
        config_pairs = zip(suite.run_configs, validated_runs, strict=True)
        estimates = [estimate_resources(*pair, timings) for pair in config_pairs]
        estimates_by_name = {
            run.run_directory.name: (run.settings["steps"], estimate)
            for run, estimate in zip(runs, estimates * len(suite.seeds), strict=True)
            if run.run_directory not in finished
        }
        if estimates_by_name:
            print(format_estimates(estimates_by_name, concurrency, bool(options.speed)))
        return SuiteOutcome(0, [], {})

    exit_code = _launch_and_report(launcher, runs, unfinished, suite.output_directory, not is_single_run)
    return SuiteOutcome(exit_code, [run.run_directory.path for run in runs], launcher.failure_causes)


def _reject_search_section(suite: "Suite") -> None:
    """Raise ``UserError`` if ``suite`` defines a search. Remove a section that is overridden by false."""
    from datamodules.runtime.errors import UserError

    for config in suite.run_configs:
        if config.pop("search", False) is not False:
            raise UserError(
                "The suite has a search section. Run the search with `roundtrip tune`, or train without it "
                "by adding --search false."
            )


def _launch_and_report(
    launcher: "Launcher",
    runs: list["Run"],
    unfinished: list["Run"],
    output_directory: Path,
    has_report: bool,
) -> int:
    """Launch the ``unfinished`` subset of ``runs``, report if ``has_report``, and return the exit code."""
    launcher.validate_runs(unfinished)
    _prepare_output_directory(output_directory, runs, unfinished)
    launcher.launch_runs(unfinished)
    if launcher.received_signal:
        print(launcher.interrupt_message)
        return 128 + launcher.received_signal
    if has_report:
        _write_suite_report(output_directory, runs[0].settings["logging"], has_new_results=bool(unfinished))
    return 1 if launcher.failed_runs else 0


def _print_finished_count(finished: set["RunDirectory"], run_count: int, output_directory: Path) -> None:
    from benchmarks.runs.provenance import compute_source_sha256

    print(f"{len(finished)} of {run_count} runs in {output_directory} have finished.", flush=True)
    if early_count := sum(directory.read_result_status() != "finished" for directory in finished):
        print(f"note: {early_count} of those were stopped early, and reports exclude them.")
    hashes = [(run_directory.read_result() or {})["versions"]["source_sha256"] for run_directory in finished]
    if mismatch_count := sum(source_hash != compute_source_sha256() for source_hash in hashes):
        print(f"note: {mismatch_count} of those were made by a different version of the source code.")


def _prepare_output_directory(output_directory: Path, runs: list["Run"], unfinished: list["Run"]) -> None:
    """Complete the interrupted commits of the finished ``runs``, and record all ``runs`` as planned."""
    from benchmarks.runs.commits import complete_interrupted_commits
    from benchmarks.runs.directory import record_planned_runs

    steps_by_directory = {run.run_directory: run.settings["steps"] for run in runs}
    complete_interrupted_commits(steps_by_directory.keys() - {run.run_directory for run in unfinished})
    record_planned_runs(output_directory, steps_by_directory)


def _write_suite_report(output_directory: Path, logging: dict[str, Any], has_new_results: bool) -> None:
    """Report on all runs in ``output_directory``. If ``has_new_results``, also log the summary to W&B."""
    from filelock import FileLock

    from benchmarks.reporting.document import SUMMARY_COLUMNS
    from callbacks.wandb_mirror import open_wandb_run, report_wandb_errors

    report_directory, suite_name = output_directory / "report", output_directory.resolve().name
    # Launchers that wait for the same run reach this point simultaneously.
    with FileLock(output_directory / ".report.lock"):
        summary = generate_report([output_directory], report_directory)
        if not (logging["wandb"] and has_new_results):
            return
        with (
            open_wandb_run(
                report_directory,
                logging["wandb"],
                logging["project"],
                f"{suite_name}/summary",
                suite_name,
                entity=logging["entity"],
                tags=logging["tags"],
            ) as wandb_run,
            report_wandb_errors(),
        ):
            import wandb

            if wandb_run is not None:
                wandb_run.log({"summary": wandb.Table(columns=list(SUMMARY_COLUMNS), data=summary)})


if __name__ == "__main__":
    run_command(main)
