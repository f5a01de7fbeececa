"""The ``roundtrip`` script, and the commands' shared process setup, error handling and table output."""

import atexit
import gc
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jsonargparse import ArgumentParser

COMMANDS = ("run", "train", "report", "evaluate", "speed", "tune", "export")
COMMANDS_WITH_USER_MODULES = ("run", "train", "speed", "tune")
"""The other commands read untrusted files, and import nothing from the working directory."""
EXIT_CODE_INTERRUPTED = 130
STARTING_ENVIRONMENT = dict(os.environ)
PROCESS_START_TIME = time.monotonic()


def run_command(
    command: Callable[[list[str]], int], arguments: list[str] | None = None, import_user_modules: bool = True
) -> None:
    """Run ``command`` and exit with its status. Print a user or OS error as one line, without a traceback.

    Args:
        command: A command's ``main``.
        arguments: Its arguments. By default ``sys.argv[1:]``.
        import_user_modules: Whether modules in the working directory can be imported.
    """
    _prioritize_own_packages()
    if import_user_modules:
        enable_user_modules()
    try:
        sys.exit(command(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        sys.exit(EXIT_CODE_INTERRUPTED)
    except Exception as error:
        from datamodules.runtime.errors import UserError

        if not isinstance(error, UserError | OSError | FloatingPointError):
            raise
        print("error:", *str(error).splitlines(), file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)


def enable_user_modules() -> None:
    """Append the working directory to ``sys.path``, where it shadows no installed package."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def _prioritize_own_packages() -> None:
    """Keep a user's ``callbacks.py`` or ``configs/`` from shadowing Roundtrip's packages.

    ``python -m`` puts the working directory first on ``sys.path``. An editable install is not on it, so
    every entry takes precedence. Child processes inherit the resulting order through ``PYTHONPATH``.
    """
    package_root = Path(__file__).parents[1]
    if not sys.flags.safe_path and Path(sys.path[0]).resolve() == Path.cwd() != package_root.resolve():
        del sys.path[0]
    if str(package_root) not in sys.path:
        sys.path.append(str(package_root))


@contextmanager
def suspend_gc() -> Iterator[None]:
    """Disable garbage collection while a command imports PyTorch and Lightning, which ``--help`` skips.

    The imports create no garbage, and collection would take a fifth of their time.
    """
    is_first_import = "lightning" not in sys.modules  # a later freeze would leak the caller's objects
    gc.disable()
    try:
        yield
    finally:
        if is_first_import:
            gc.freeze()
            atexit.register(gc.unfreeze)  # otherwise Triton reports all its objects as leaked
        gc.enable()


def silence_lightning() -> None:
    """Hide Lightning's tips and warnings, which assume a supervised training loop.

    Call it after importing Lightning, which sets its log levels on import.
    """
    for logger_name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(logger_name).setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module="lightning")


def make_parser(program: str, description: str | None, epilog: str | None = None) -> "ArgumentParser":
    """Return an empty parser for a command. ``program``, ``description`` and ``epilog`` go into its help."""
    # Imported here, after run_command has removed the working directory from sys.path.
    from jsonargparse import ArgumentParser

    return ArgumentParser(prog=program, description=description, epilog=epilog, exit_on_error=False)


def is_help_requested(arguments: list[str]) -> bool:
    """Return whether ``arguments`` contain ``--help`` or ``-h``."""
    return "--help" in arguments or "-h" in arguments


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """Print ``rows`` under ``header`` as plain text, without truncation and without empty columns."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    column_indices = [index for index in range(len(header)) if any(row[index] for row in rows)]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for index in column_indices:
        table.add_column(Text(header[index]), overflow="fold")
    for row in rows:
        table.add_row(*(Text(row[index]) for index in column_indices))
    console = Console()
    console.width = console.width if console.is_terminal else 1000
    console.print(table)


def main() -> None:
    run_command(_dispatch_command, import_user_modules=False)


def _dispatch_command(arguments: list[str]) -> int:
    if not arguments or is_help_requested(arguments[:1]):
        print(f"usage: roundtrip {{{','.join(COMMANDS)}}} ...\nEach command has its own --help.")
        return 0
    if arguments[0] not in COMMANDS:
        from datamodules.runtime.errors import make_unknown_name_error

        raise make_unknown_name_error("command", arguments[0], COMMANDS)
    if arguments[0] in COMMANDS_WITH_USER_MODULES:
        enable_user_modules()
    return import_module(f"benchmarks.{arguments[0]}").main(arguments[1:])
