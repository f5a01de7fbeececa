"""Generate tables, statistics and figures from runs and score files."""

from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from benchmarks.console import is_help_requested, make_parser, print_table, run_command, suspend_gc
from benchmarks.reporting.options import ReportOptions

if TYPE_CHECKING:
    from jsonargparse import ArgumentParser


def build_parser() -> "ArgumentParser":
    """Define the command's options."""
    parser = make_parser("roundtrip report", __doc__)
    parser.add_argument(
        "paths",
        type=str,
        nargs="+",
        metavar="PATH",
        help="A directory that is searched recursively for finished and unfinished runs, or a CSV file with "
        "the columns method, task (or game), seed (or run), score and optionally steps.",
    )
    parser.add_argument(
        "--out",
        type=str,
        default="report",
        metavar="DIR",
        help="The output directory, for report.html, summary.csv, tables/ and figures/.",
    )
    parser.add_class_arguments(ReportOptions)
    return parser


def main(arguments: list[str]) -> int:
    parser = build_parser()
    if is_help_requested(arguments):
        parser.print_help()
        return 0
    with suspend_gc():
        from benchmarks.config.command_line import parse_command_options

    options = parse_command_options(parser, arguments)
    report_options = ReportOptions(**{field.name: options[field.name] for field in fields(ReportOptions)})
    paths = [Path(path).expanduser() for path in options.paths]
    generate_report(paths, Path(options.out).expanduser(), report_options)
    return 0


def generate_report(
    paths: list[Path], output_directory: Path, options: ReportOptions | None = None
) -> list[list[object]]:
    """Write the report on ``paths`` to ``output_directory``, print its scores, and return the summary."""
    with suspend_gc():
        from benchmarks.reporting.document import write_report
        from benchmarks.reporting.output import PAGE, SUMMARY
        from datamodules.runtime.errors import UserError

    if (output_directory / SUMMARY).resolve() in [path.resolve() for path in paths]:
        raise UserError(f"The report would overwrite {output_directory / SUMMARY}. Choose another --out.")
    if output_directory.exists() and not output_directory.is_dir():
        raise UserError(f"--out must be a directory, and {output_directory} is a file.")
    report = write_report(paths, output_directory, options)
    for section in report.sections:
        print(f"\n{section.title}")
        print_table(*section.format_own_scores())
        print(section.protocol, *section.warnings, sep="\n")
    print(f"\nThe report is {output_directory / PAGE}")
    return report.summary_rows


if __name__ == "__main__":
    run_command(main, import_user_modules=False)
