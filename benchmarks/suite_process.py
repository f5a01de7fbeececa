"""Runs ``roundtrip run`` in a child process for ``benchmarks.api``, and reports its outcome as JSON.

The command installs signal handlers and sets environment variables, which a library call must not.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import Any

from benchmarks.console import run_command
from benchmarks.run import execute_suite
from benchmarks.runs.signals import exit_on_stop_signal


def run_suite_process(arguments: list[str], is_single_run: bool, verbose: bool) -> list[Path]:
    """Run a suite to its end, and return its run directories. Raise the cause of any failure.

    Args:
        arguments: The command line of ``roundtrip run``.
        is_single_run: As for :func:`benchmarks.run.execute_suite`.
        verbose: Whether to copy the command's output to ``sys.stdout``.
    """
    from benchmarks.runs.failures import RunError
    from datamodules.runtime.errors import UserError

    with tempfile.TemporaryDirectory(prefix="roundtrip-") as temporary_directory:
        request_path = Path(temporary_directory, "request.json")
        request_path.write_text(json.dumps({"arguments": arguments, "is_single_run": is_single_run}))
        exit_code, output_lines = _run_child_process(request_path, verbose)
        outcome_path = _get_outcome_path(request_path)
        outcome = json.loads(outcome_path.read_text()) if outcome_path.exists() else {}
    if "user_error" in outcome:
        raise UserError(outcome["user_error"])
    if "error" in outcome:
        error = RunError(outcome["error"])
        error.add_note("".join(output_lines[-50:]))
        raise error
    if causes := outcome.get("failure_causes"):
        lines = [f"{name}: {cause}" for name, cause in causes.items()]
        header = [f"{len(causes)} of {len(outcome['run_paths'])} runs failed:"] if not is_single_run else []
        raise RunError("\n".join(header + lines))
    if exit_code or not outcome:
        signal_number = -exit_code if exit_code < 0 else exit_code - 128
        if signal_number in signal.valid_signals():
            raise RunError(f"Stopped by signal {signal_number}. Repeat the call to resume.")
        raise RunError(
            f"The launcher exited with code {exit_code}. Its last output: {''.join(output_lines[-20:])}"
        )
    return [Path(path) for path in outcome["run_paths"]]


def _run_child_process(request_path: Path, verbose: bool) -> tuple[int, list[str]]:
    """Return the exit code and the output of the child. On any exception, stop it and wait for it first."""
    from datamodules.runtime.processes import get_import_path_variables

    output_lines: list[str] = []
    with subprocess.Popen(
        [sys.executable, "-u", "-m", __name__, str(request_path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        env=os.environ | get_import_path_variables() | {"PYTHONIOENCODING": "utf-8"},
    ) as process:
        assert process.stdout is not None
        try:
            for line in process.stdout:
                output_lines.append(line)
                if verbose:
                    print(line, end="", flush=True)
            process.wait()
        except BaseException:
            process.terminate()  # its runs save their checkpoints
            remaining_output = process.stdout.read()
            process.wait()
            if verbose:
                print(remaining_output, end="", flush=True)
            raise
    return process.returncode, output_lines


def _get_outcome_path(request_path: Path) -> Path:
    return request_path.with_name("outcome.json")


def _stop_when_parent_exits() -> None:
    """Send this process SIGTERM when its standard input closes, as it does if a notebook's kernel dies."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


@exit_on_stop_signal()
def main(arguments: list[str]) -> int:
    request_path = Path(arguments[0])
    threading.Thread(target=_stop_when_parent_exits, daemon=True).start()

    def write_outcome(outcome: dict[str, Any]) -> None:
        _get_outcome_path(request_path).write_text(json.dumps(outcome, default=str))

    try:
        outcome = execute_suite(**json.loads(request_path.read_text()))
    except Exception as error:
        from benchmarks.runs.failures import format_cause
        from datamodules.runtime.errors import UserError

        if not isinstance(error, UserError):
            write_outcome({"error": format_cause(error)})
            raise
        write_outcome({"user_error": str(error)})
        return 2
    write_outcome(outcome._asdict())
    return outcome.exit_code


if __name__ == "__main__":
    run_command(main)
