"""A process that runs updates on request, so that several can be timed in alternation or concurrently."""

import json
import os
import resource
import subprocess
import sys
import time
from typing import Any, Self


class BenchmarkProcess:
    """A subprocess that prints one line when it is ready, and one after each requested number of updates.

    Attributes:
        replies: The lines read from its standard output so far.
    """

    def __init__(self, command: list[str]) -> None:
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.replies: list[str] = []

    @classmethod
    def start_workload(cls, config: dict[str, Any], workload_name: str) -> Self:
        """Start ``benchmarks.profiling.measurement`` with these arguments. Its replies are JSON."""
        arguments = [json.dumps(config), workload_name]
        return cls([sys.executable, "-m", "benchmarks.profiling.measurement", *arguments])

    def request_updates(self, update_count: int) -> None:
        print(update_count, file=self.process.stdin, flush=True)

    def read_reply(self) -> str:
        assert self.process.stdout
        if not (line := self.process.stdout.readline()):
            raise ChildProcessError(f"A benchmark process exited with code {self.process.wait()}.")
        self.replies.append(line)
        return line

    def finish_process(self) -> int:
        """End the process, read its remaining replies, and return its peak resident memory in bytes."""
        assert self.process.stdin
        self.process.stdin.close()
        self.replies += self.process.stdout or []
        _, status, usage = os.wait4(self.process.pid, 0)
        if status:
            raise ChildProcessError(
                f"A benchmark process exited with code {os.waitstatus_to_exitcode(status)}."
            )
        return get_peak_bytes(usage)

    def kill_process(self) -> None:
        self.process.kill()
        self.process.communicate()


def time_updates(processes: list[BenchmarkProcess], update_count: int) -> float:
    """Run ``update_count`` updates in all ``processes`` concurrently. Return the wall seconds per update."""
    start = time.perf_counter()
    for process in processes:
        process.request_updates(update_count)
    for process in processes:
        process.read_reply()
    return (time.perf_counter() - start) / (update_count * len(processes))


def get_peak_bytes(usage: resource.struct_rusage) -> int:
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
