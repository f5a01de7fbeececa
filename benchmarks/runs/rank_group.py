"""Coordinates the start of the processes that the user launches: torchrun's ranks, or one for each node.

Only rank 0 validates, locks and writes. It sends the others either the plan of the run or an exit code, so
that none waits for a process group that will never form.
"""

import json
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, Self

from torch import distributed

from benchmarks.config.settings import Settings, merge_settings
from benchmarks.runs.failures import RunError, format_cause
from callbacks.checkpoints import handle_stop_signals
from datamodules.runtime.errors import UserError

START_TIMEOUT = timedelta(minutes=30)
EXIT_TIMEOUT = timedelta(seconds=60)
"""How long rank 0 keeps its exit code available for the processes that are still starting."""

NODE_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK")


class RunPlan(NamedTuple):
    """What every rank needs in order to fit: the settings, the run directory and the checkpoint's path."""

    settings: Settings
    directory: str
    checkpoint_path: str | None


class RankGroup:
    """The ``size`` processes that the user has launched for one run, of which this one has ``index``."""

    def __init__(self, index: int = 0, size: int = 1) -> None:
        self.index, self.size = index, size
        self._sent_keys: set[str] = set()
        self._store: distributed.Store | None = None

    @classmethod
    def from_environment(cls, settings: Settings) -> Self:
        """Read torchrun's variables, or those that ``trainer.num_nodes`` in ``settings`` requires."""
        if distributed.is_torchelastic_launched():
            return cls(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        node_count = _get_trainer_settings(settings).get("num_nodes")
        if type(node_count) is not int or node_count < 2:
            return cls()
        address, port, node_rank = (os.environ.get(name, "") for name in NODE_VARIABLES)
        if not (address and port.isdecimal() and node_rank.isdecimal() and int(node_rank) < node_count):
            raise UserError(
                f"trainer.num_nodes={node_count} requires torchrun, or this command on each node with "
                f"MASTER_ADDR, MASTER_PORT and a NODE_RANK from 0 to {node_count - 1}."
            )
        return cls(int(node_rank), node_count)

    def send_plan(self, plan: RunPlan) -> None:
        """Send ``plan`` from rank 0, and wait until every process is ready to fit it."""
        if self.size == 1:
            return
        with self._use_store() as store:
            self._send_message(store, "plan", {"plan": plan})
            for index in range(1, self.size):
                if cause := store.get(f"reply/{index}").decode():
                    raise RunError(f"Process {index} cannot start: {cause}")

    def send_start(self) -> None:
        """Let the processes that have received the plan join the process group."""
        if self.size > 1:
            with self._use_store() as store:
                self._send_message(store, "start", {})

    def send_exit_code(self, exit_code: int, message: str) -> None:
        """Make the other processes print ``message`` and exit, unless they have started to fit."""
        if self.size == 1 or "start" in self._sent_keys:
            return
        with suppress(RunError), self._use_store() as store:
            key = "start" if self._sent_keys else "plan"
            self._send_message(store, key, {"exit_code": exit_code, "message": message})
            store.wait([f"reply/{index}" for index in range(1, self.size)], EXIT_TIMEOUT)

    def receive_plan(self) -> RunPlan | int:
        """Return the plan of rank 0, or else its exit code."""
        with self._use_store() as store:
            message = json.loads(store.get("plan"))
            if "plan" in message:
                return RunPlan(*message["plan"])
            print(message["message"], flush=True)
            store.set(f"reply/{self.index}", "")
            return message["exit_code"]

    @contextmanager
    def report_readiness(self) -> Iterator[None]:
        """Tell rank 0 whether the block has succeeded, and wait until rank 0 starts the fit."""
        try:
            yield
        except Exception as error:
            with self._use_store() as store:
                store.set(f"reply/{self.index}", format_cause(error))
            raise
        with self._use_store() as store:
            store.set(f"reply/{self.index}", "")
            if message := json.loads(store.get("start")):
                raise RunError(f"Rank 0 has exited. {message['message']}")

    def _send_message(self, store: distributed.Store, key: str, message: dict[str, Any]) -> None:
        self._sent_keys.add(key)
        store.set(key, json.dumps(message))

    @contextmanager
    def _use_store(self) -> Iterator[distributed.Store]:
        """Yield the store at the address of the process group, which later shares its server."""
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        try:
            # A Python signal handler would not run while the store blocks.
            with handle_stop_signals(signal.SIG_DFL):  # type: ignore[arg-type]
                if self._store is None:
                    is_server = self.index == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
                    tcp_store = distributed.TCPStore(
                        address,
                        port,
                        None,
                        is_server,
                        START_TIMEOUT,
                        wait_for_workers=False,
                        multi_tenant=True,
                    )
                    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
                    self._store = distributed.PrefixStore(f"roundtrip/{attempt}", tcp_store)
                yield self._store
        except distributed.DistError as error:
            raise RunError(
                f"The {self.size} processes did not all connect to {address}:{port}: {format_cause(error)}"
            ) from None


def apply_torchrun_layout(settings: Settings) -> Settings:
    """Return ``settings`` with the ``trainer.devices`` and ``trainer.num_nodes`` of torchrun's launch."""
    if not distributed.is_torchelastic_launched():
        return settings
    world_size, local_size = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    requested, node_count = _get_trainer_settings(settings), world_size // local_size
    devices = requested.get("devices", 1)
    has_indices = isinstance(devices, list) and len(devices) == local_size
    # A stored config.yaml has the world size.
    is_valid = has_indices or devices in (1, -1, "auto", local_size, world_size)
    if not is_valid or requested.get("num_nodes", 1) not in (1, node_count) or world_size % local_size:
        raise UserError(
            f"torchrun has started {world_size} ranks, {local_size} on this node, which contradicts "
            f"trainer.devices={devices} and trainer.num_nodes={requested.get('num_nodes', 1)}. Omit both, "
            "and start equally many ranks on each node."
        )
    layout = {"devices": devices if has_indices else local_size, "num_nodes": node_count}
    return merge_settings(settings, {"trainer": layout})


def _get_trainer_settings(settings: Settings) -> Settings:
    return settings["trainer"] if isinstance(settings.get("trainer"), dict) else {}
