"""Time each method's update on this machine, at the paper's settings, including replay sampling.

For a model-based method, also time a model update (:fit), rollouts (:rollout) or action planning (:plan).
Without --methods, a CPU skips the largest methods.
"""

import json
import math
import shlex
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from benchmarks.console import (
    is_help_requested,
    make_parser,
    print_table,
    run_command,
    silence_lightning,
    suspend_gc,
)
from benchmarks.profiling.benchmark_process import BenchmarkProcess, time_updates

if TYPE_CHECKING:
    from jsonargparse import ArgumentParser

HEADER = [
    "case",
    "ms",
    "GFLOP",
    "share",
    "sampling",
    "kernels",
    "eager ops",
    "syncs",
    "peak GB",
    "replay GB",
    "peer ms",
    "peer GB",
    "speed-up",
]


def measure_case(
    settings: dict[str, Any], workload_name: str, peer: str | None, rounds: int, seconds: float
) -> dict[str, Any]:
    """Time one workload, and return the measurements.

    Args:
        settings: The run's resolved settings.
        workload_name: A key of the agent's ``get_workloads()``.
        peer: The command of another implementation, which is timed in alternation.
        rounds: The number of timed rounds.
        seconds: The minimum duration of a round.
    """
    processes = [workload_process := BenchmarkProcess.start_workload(settings, workload_name)]
    ready_message = json.loads(workload_process.read_reply())
    if peer:
        processes.append(BenchmarkProcess(shlex.split(peer)))
        processes[-1].read_reply()
    min_update_count = ready_message["at_least"]
    latest_peer_seconds = [time_updates([process], min_update_count) for process in processes][
        -1
    ]  # also the warm-up
    update_count, round_seconds, peer_rounds, sampling_shares = min_update_count, [], [], []
    for _ in range(rounds):
        while (update_seconds := time_updates([workload_process], update_count)) * update_count < seconds:
            update_count = min_update_count * math.ceil(1.2 * seconds / update_seconds / min_update_count)
        round_seconds.append(update_seconds)
        sampling_shares.append(json.loads(workload_process.replies[-1])["sampling_share"])
        if peer:  # a much slower peer runs fewer updates
            peer_update_count = min(
                update_count, min_update_count * math.ceil(seconds / latest_peer_seconds / min_update_count)
            )
            peer_rounds.append(latest_peer_seconds := time_updates(processes[1:], peer_update_count))

    workload_process.finish_process()
    measurements = {
        "seconds": median(round_seconds),
        "rounds": round_seconds,
        "sampling_share": median(sampling_shares),
    }
    measurements |= json.loads(workload_process.replies[-1])
    measurements["matrix_share"] = (
        measurements["flop"] / measurements["matrix_rate"] / measurements["seconds"]
    )
    if peer:
        measurements |= {
            "peer_seconds": median(peer_rounds),
            "peer_rounds": peer_rounds,
            "peer_peak_bytes": processes[-1].finish_process(),
        }
    return measurements


def build_parser() -> "ArgumentParser":
    """Define the command's own options."""
    epilog = "--config, --methods, --tasks and every run option select the cases, as in `roundtrip run`."
    parser = make_parser("roundtrip speed", __doc__, epilog)
    add = parser.add_argument
    add("--rounds", type=int, default=3, metavar="N", help="Timed rounds per case. The median is reported.")
    add("--seconds", type=float, default=3.0, metavar="S", help="The minimum duration of a round.")
    add(
        "--peers",
        type=dict[str, str],
        default={},
        metavar="MAP",
        help="Commands to time in alternation with a case, as in '{spr/pong: python theirs.py}'. A peer "
        "prints a line when it is ready. It then reads update counts, and prints a line after running each.",
    )
    add("--out", type=str, metavar="FILE", help="Also write the results as JSON, for `run --speed FILE`.")
    return parser


def main(arguments: list[str]) -> int:
    parser = build_parser()
    if is_help_requested(arguments):
        parser.print_help()
        return 0
    with suspend_gc():
        from benchmarks.config.command_line import parse_suite_command
        from benchmarks.profiling.cases import select_cases
        from datamodules.runtime.errors import UserError, make_unknown_name_error
        from datamodules.runtime.files import write_text_atomic

    silence_lightning()
    options, command = parse_suite_command(parser, arguments)
    rounds, seconds, peers = options.rounds, options.seconds, options.peers
    if not (rounds > 0 and seconds > 0):
        raise UserError(f"--rounds and --seconds must be positive numbers, not {rounds} and {seconds}.")
    cases = select_cases(command, list(vars(options)))
    if unknown_cases := peers.keys() - cases.keys():
        raise make_unknown_name_error("case", min(unknown_cases), cases)

    results = {}
    for name, (settings, workload_name, timing_key) in cases.items():
        print(f"Timing {name}", flush=True)
        metadata = {"kind": timing_key, "task": settings["task"], "compiled": settings["model"]["compile"]}
        results[name] = measure_case(settings, workload_name, peers.get(name), rounds, seconds) | metadata
        if options.out:  # after each case, so that an interrupted command keeps its results
            write_text_atomic(Path(options.out).expanduser(), json.dumps(results, indent=1) + "\n")
    print_table(HEADER, [[name, *_format_columns(measurements)] for name, measurements in results.items()])
    for name, measurements in results.items():
        for reason in measurements["acceleration"]["fallback_reasons"]:
            print(f"{name}: {reason}")
    print("Eager ops are the operations outside graphs, and syncs the host reads, in one whole agent step.")
    print("For a workload of a training phase, they are those of one call.")
    rate = median(measurements["matrix_rate"] for measurements in results.values())
    print(f"The share is relative to this machine's matrix multiplication rate, {rate / 1e9:,.0f} GFLOP/s.")
    return 0


def _format_columns(measurements: dict[str, Any]) -> list[str]:
    columns = [
        f"{1e3 * measurements['seconds']:,.2f}",
        f"{measurements['flop'] / 1e9:,.2f}",
        f"{measurements['matrix_share']:.0%}",
        f"{measurements['sampling_share']:.1%}" if measurements["sampling_share"] else "",
        *(f"{measurements[key]:,.0f}" for key in ("kernels", "eager_ops_per_step", "host_syncs_per_step")),
        f"{measurements['peak_bytes'] / 1e9:.2f}",
        f"{measurements['replay_bytes'] / 1e9:.2f}",
    ]
    if "peer_seconds" not in measurements:
        return [*columns, "", "", ""]
    ratio = measurements["peer_seconds"] / measurements["seconds"]
    return [
        *columns,
        f"{1e3 * measurements['peer_seconds']:,.1f}",
        f"{measurements['peer_peak_bytes'] / 1e9:.2f}",
        f"{ratio:.2f}×",
    ]


if __name__ == "__main__":
    run_command(main)
