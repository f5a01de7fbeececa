"""Loads suites as the command line does."""

from benchmarks.config.command_line import parse_command_line
from benchmarks.config.suite import load_suite


def load_suite_arguments(*arguments):
    return load_suite(parse_command_line([str(argument) for argument in arguments]))


def load_suite_text(directory, text, *options):
    """Load a suite from ``text``, written to a file in ``directory``, and from command-line ``options``."""
    (directory / "suite.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_suite_arguments(f"--config={directory}/suite.yaml", *options)
