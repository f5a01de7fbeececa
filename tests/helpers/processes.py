"""Runs the commands in subprocesses, and reads their output files."""

import csv
import json
import os
import shlex
import signal
import subprocess
import sys
import time

import psutil

WAIT_TIMEOUT_SECONDS = 600

# A run that is long enough to interrupt, with a short evaluation.
BREAKOUT = shlex.split(
    "--config configs/smoke.yaml --tasks breakout --methods spr --steps 240 "
    "--model.horizon 1 --env.max_steps 150 --logging.wandb false"
)
BREAKOUT_RUN = "spr/breakout/seed1"

# The cheapest real run, for `train`. It logs a row every 20 steps.
SMALL_SAC = shlex.split(
    "--method sac --task Pendulum-v1 --steps 60 --data.warmup 30 --model.batch_size 8 --model.hidden_dim 8 "
    "--evaluation.episodes 1 --evaluation.every 40 --logging.every 20 --logging.wandb false --threads 1"
)
SAC_RUN = "sac/Pendulum-v1/seed1"


def start_command(command, *arguments, **options):
    command_line = [sys.executable, "-m", f"benchmarks.{command}", *map(str, arguments)]
    return subprocess.Popen(
        command_line,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        **options,
    )


def run_command(command, *arguments, expected_exit_code=0, **options):
    process = start_command(command, *arguments, **options)
    output, _ = process.communicate()
    assert process.returncode == expected_exit_code, output
    assert "Traceback" not in output
    return output


def read_result(directory):
    return json.loads((directory / "result.json").read_text(), parse_constant=reject_json_constant)


def reject_json_constant(name):
    raise ValueError(f"{name} is not valid JSON")


def read_metrics(directory):
    with (directory / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def get_run_fingerprint(directory):
    result = read_result(directory)
    return [result[key] for key in ("weights_sha256", "updates", "evaluations")] + [
        row | {"wall_seconds": 0} for row in read_metrics(directory)
    ]


def snapshot_directory(directory):
    return {
        path: (path.stat().st_mtime_ns, path.read_bytes()) for path in directory.rglob("*") if path.is_file()
    }


def wait_until(condition, process=None, timeout_seconds=WAIT_TIMEOUT_SECONDS):
    """Poll ``condition`` until it is true. Fail if ``process`` exits first, or after ``timeout_seconds``."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert process is None or process.poll() is None, process.stdout.read()
        if time.monotonic() > deadline:
            if process is not None:
                kill_process_tree(process)
            raise TimeoutError(f"The condition is still false after timeout_seconds={timeout_seconds}.")
        time.sleep(0.002)


def has_reached_step(run_directory, env_steps):
    """Return a condition that is true once ``metrics.csv`` has a complete row at ``env_steps`` or later."""
    metrics_path = run_directory / "metrics.csv"

    def check_last_row():
        rows = metrics_path.read_text().split("\n")[1:-1] if metrics_path.exists() else []
        return bool(rows) and int(rows[-1].split(",")[0]) >= env_steps

    return check_last_row


def kill_process_tree(process):
    """Send SIGKILL to the process group of ``process``, and wait for all of its descendants to end."""
    descendants = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    wait_until(lambda: all(map(has_ended, descendants)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
