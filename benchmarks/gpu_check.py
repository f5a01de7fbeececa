"""Check this machine's GPU in under ten minutes: the gpu tests, rendering, and the speed of each mode.

Without a GPU, it runs the same steps at smoke sizes with emulated graphs, which tests only the code.
The exit status is 1 if a test fails, rendering fails, or a mode falls back to a slower one.
"""

import json
import math
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks.console import is_help_requested, make_parser, run_command, silence_lightning, suspend_gc
from benchmarks.profiling.benchmark_process import BenchmarkProcess, time_updates

if TYPE_CHECKING:
    from jsonargparse import ArgumentParser

DEFAULT_CASES = ("playvirtual/cheetah-run", "playvirtual/pong", "mbpo/hopper")
MODES: dict[str, dict[str, Any]] = {
    "eager": {"compile": False, "cuda_graph": False, "bfloat16": False},
    "compiled": {"compile": True, "cuda_graph": False, "bfloat16": False},
    "captured": {"compile": True, "cuda_graph": True, "bfloat16": False},
    "bfloat16": {"compile": True, "cuda_graph": True, "bfloat16": True},
}
REPLAY_CAPACITY = 10_000
GPU_BYTES_PER_PROCESS = 6e9
RENDERED_FRAME_COUNT = 50
TEST_COMMAND = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/modules/acceleration/test_gpu.py"]

type Settings = dict[str, Any]


class GpuCheck:
    """Collects the rows of the table: a check, its result, and whether it passed."""

    def __init__(self) -> None:
        import torch

        self.has_gpu = torch.cuda.is_available()
        self.rows: list[tuple[str, str, bool]] = []
        device_name = torch.cuda.get_device_name() if self.has_gpu else "CPU, at smoke sizes"
        self.add_row("device", f"{device_name}; PyTorch {torch.__version__}")
        memory_bytes = torch.cuda.get_device_properties().total_memory if self.has_gpu else math.inf
        self.max_process_count = int(max(1, min(16, memory_bytes / GPU_BYTES_PER_PROCESS)))
        self.core_count = torch.get_num_threads()

    def add_row(self, check: str, result: str, has_passed: bool = True) -> None:
        self.rows.append((check, result, has_passed))
        print(f"{check}: {result}{'' if has_passed else ' (FAILED)'}", flush=True)

    def format_table(self) -> str:
        lines = ["| Check | Result | Status |", "|---|---|---|"]
        for check, result, has_passed in self.rows:
            lines.append(f"| {check} | {result.replace('|', '/')} | {'ok' if has_passed else 'FAILED'} |")
        return "\n".join(lines) + "\n"

    def make_mode_settings(self, case: str) -> dict[str, Settings]:
        """Return the settings of ``case`` in each mode that its method has, the fastest last."""
        from benchmarks.config.lightning_cli import resolve_config
        from benchmarks.config.presets import apply_presets, apply_smoke_sizes
        from benchmarks.config.settings import merge_settings

        method, _, task = case.partition("/")
        settings = apply_presets(
            {"method": method, "task": task, "threads": 1, "data.capacity": REPLAY_CAPACITY}
        )
        settings = resolve_config(settings if self.has_gpu else apply_smoke_sizes(settings))
        mode_settings = {}
        for mode, options in MODES.items():
            if mode != "bfloat16" or "bfloat16" in settings["model"]:
                options = {key: value for key, value in options.items() if key in settings["model"]}
                if options["cuda_graph"] and not self.has_gpu:
                    options |= {"compile": False, "cuda_graph": "emulate"}
                mode_settings[mode] = merge_settings(settings, {"model": options})
        return mode_settings

    def run_tests(self) -> None:
        worker_count = min(self.core_count // 2, self.max_process_count) if self.has_gpu else 0
        pytest_process = subprocess.run(
            [*TEST_COMMAND, f"--numprocesses={worker_count}"],
            cwd=Path(__file__).parents[1],
            capture_output=True,
            text=True,
        )
        output = (pytest_process.stdout.strip() or pytest_process.stderr.strip()).splitlines()
        if pytest_process.returncode:
            print(*output, sep="\n")
        self.add_row("gpu tests", output[-1], pytest_process.returncode == 0)

    def check_rendering(self) -> None:
        from datamodules import DMCTask
        from datamodules.envs.rendering import choose_renderer
        from datamodules.runtime.errors import UserError

        try:
            with DMCTask("cartpole-swingup", action_repeat=8).make_env(training=True) as env:
                env.reset(seed=0)
                start = time.perf_counter()
                frames = [env.step(env.action_space.sample())[0] for _ in range(RENDERED_FRAME_COUNT)]
                milliseconds = 1e3 * (time.perf_counter() - start) / RENDERED_FRAME_COUNT
        except UserError as error:
            self.add_row("rendering", str(error), has_passed=False)
            return
        self.add_row(
            "rendering",
            f"{milliseconds:.1f} ms a step with {choose_renderer()}",
            bool((frames[0] != frames[-1]).any()),
        )

    def time_modes(self, settings_by_name: dict[str, Settings]) -> None:
        """Compile up to ``max_process_count`` workloads concurrently, and then time them sequentially."""
        for start_index in range(0, len(settings_by_name), self.max_process_count):
            names = list(settings_by_name)[start_index : start_index + self.max_process_count]
            with self._start_workloads([settings_by_name[name] for name in names]) as processes:
                for name, process in zip(names, processes, strict=True):
                    self._time_processes(name, [process])

    def time_shared_gpu(
        self, case: str, settings: Settings, run_counts: Sequence[int], mps_label: str
    ) -> None:
        """Time ``case`` in each of ``run_counts`` concurrent processes. ``mps_label`` labels the rows."""
        run_counts = [count for count in run_counts if count <= self.max_process_count]
        with self._start_workloads([settings] * max(run_counts, default=0)) as processes:
            for count in run_counts:
                self._time_processes(f"{case}, {count} concurrent {mps_label}", processes[:count])

    @contextmanager
    def _start_workloads(self, settings_list: list[Settings]) -> Iterator[list[BenchmarkProcess]]:
        from benchmarks.launchers.gpu_sharing import START_INTERVAL_SECONDS
        from modules.core.workloads import UPDATE_WORKLOAD

        with ExitStack() as stack:
            processes = []
            for settings in settings_list:
                processes.append(BenchmarkProcess.start_workload(settings, UPDATE_WORKLOAD))
                stack.callback(processes[-1].kill_process)
                time.sleep(START_INTERVAL_SECONDS * self.has_gpu)
            for process in processes:
                with suppress(ChildProcessError):  # reported as that workload's row
                    process.read_reply()
            yield processes

    def _time_processes(self, name: str, processes: list[BenchmarkProcess]) -> None:
        if not all(process.replies for process in processes):
            self.add_row(name, "the process failed, with the error above", has_passed=False)
            return
        ready_messages = [json.loads(process.replies[0]) for process in processes]
        update_count = ready_messages[0]["at_least"]
        update_count *= math.ceil(
            (1 if self.has_gpu else 0.01) / time_updates(processes[:1], update_count) / update_count
        )
        result = f"{1e3 * time_updates(processes, update_count):.2f} ms an update"
        reasons = {
            reason for message in ready_messages for reason in message["acceleration"]["fallback_reasons"]
        }
        if gradient_error := ready_messages[0]["acceleration"]["gradient_error"]:
            result += f"; gradient error {gradient_error:.1e}"
        self.add_row(name, " ".join([result, *sorted(reasons)]), has_passed=not reasons)


def build_parser() -> "ArgumentParser":
    """Define the command's options."""
    parser = make_parser("scripts/gpu-check", __doc__)
    add = parser.add_argument
    add("--out", type=str, default="gpu-check.md", metavar="FILE", help="The Markdown file for the table.")
    add(
        "--cases",
        type=tuple[str, ...],
        default=DEFAULT_CASES,
        metavar="LIST",
        help="METHOD/TASK pairs to time.",
    )
    add(
        "--runs",
        type=tuple[int, ...],
        default=(1, 4, 8),
        metavar="LIST",
        help="Numbers of runs that share a GPU.",
    )
    return parser


def main(arguments: list[str]) -> int:
    parser = build_parser()
    if is_help_requested(arguments):
        parser.print_help()
        return 0
    with suspend_gc():
        from benchmarks.config.command_line import parse_command_options
        from benchmarks.launchers.gpu_sharing import run_mps_daemon
        from datamodules.runtime.errors import UserError
        from datamodules.runtime.files import write_text_atomic

    silence_lightning()
    options = parse_command_options(parser, arguments)
    if not all(count > 0 for count in options.runs):
        raise UserError(f"--runs must list positive integers, not {list(options.runs)}.")
    check, start = GpuCheck(), time.monotonic()
    cases = {case: check.make_mode_settings(case) for case in options.cases}
    try:
        check.check_rendering()
        check.run_tests()
        check.time_modes(
            {
                f"{case}, {mode}": modes[mode]
                for mode in MODES
                for case, modes in cases.items()
                if mode in modes
            }
        )
        with run_mps_daemon() as has_mps:
            for case, modes in cases.items():
                check.time_shared_gpu(
                    case, [*modes.values()][-1], options.runs, "with MPS" if has_mps else "without MPS"
                )
        check.add_row("duration", f"{time.monotonic() - start:.0f} s")
    finally:
        write_text_atomic(Path(options.out).expanduser(), check.format_table())
    print(f"\n{check.format_table()}\nThe table is in {options.out}.")
    return int(not all(has_passed for *_, has_passed in check.rows))


if __name__ == "__main__":
    run_command(main)
