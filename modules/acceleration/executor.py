"""Runs tensor code with optimized kernels and as a graph, as long as both reproduce the plain eager code."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_map_only, tree_unflatten

from datamodules import ranks
from modules.acceleration.cuda_graphs import Graph
from modules.acceleration.kernels import PLAIN_KERNELS, KernelSettings, use_kernels
from modules.acceleration.state import SCALAR_TYPES, ReachableState
from modules.acceleration.verification import (
    StateSnapshot,
    VerificationError,
    compare_replay,
    describe_error,
    get_host_rng_states,
    verify_kernels,
)

WARMUP_CALL_COUNT = 2
"""Eager calls before a capture, which create the optimizer state and compile the kernels."""

VERIFIED_REPLAYS = (0, 1, 10, 100)
VERIFICATION_PERIOD = 1000
"""The replays with these indices, and with multiples of the period, are compared with an eager call."""

MAX_SHORT_LIVED_GRAPHS = 5
MIN_USEFUL_REPLAY_COUNT = 10
"""Graphs are disabled when one value has invalidated ``MAX_SHORT_LIVED_GRAPHS`` consecutive graphs, each
after fewer than ``MIN_USEFUL_REPLAY_COUNT`` replays."""

MAX_SIGNATURE_COUNT = 256
"""The limit on distinct (function, arguments) keys. An evaluation has one per batch size, up to 100."""

IN_PLACE_HINT = "Keep each value that changes in a buffer, and modify it in place."


class Executor:
    """Calls functions of fixed tensor shapes. The side effects of every call are applied exactly once.

    Tensor and generator arguments may differ from call to call. Each combination of tensor shapes and
    remaining arguments has its own graph, which is recaptured if a value reachable by its function changes.

    Args:
        kernels: The kernel settings. They become ``PLAIN_KERNELS`` if :func:`verify_kernels` fails.
        graph_type: The class that captures calls, or None for eager calls. It becomes None if a capture fails
            or a replay differs from an eager call.

    Attributes:
        fallback_reasons: The reason for each fallback of ``kernels`` or ``graph_type``.
        gradient_error: The largest error that :func:`verify_kernels` has accepted.
    """

    def __init__(
        self, kernels: KernelSettings = PLAIN_KERNELS, graph_type: type[Graph] | None = None
    ) -> None:
        self.kernels, self.graph_type = kernels, graph_type
        self.fallback_reasons: list[str] = []
        self.gradient_error: float | None = None
        self.replay_count = 0
        self.is_capturing = False
        self._is_running = self._is_closed = False
        self._call_counts: Counter[Hashable] = Counter()
        self._short_lived_counts: Counter[tuple[Hashable, str]] = Counter()
        self._verified_keys: set[Hashable] = set()
        self._captured_calls: dict[Hashable, _CapturedCall] = {}

    def run_function(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        plain_kernels: bool = False,
        warmup_call_count: int = WARMUP_CALL_COUNT,
    ) -> Any:
        """Return ``function(*arguments)``. A nested call becomes part of the enclosing call's graph.

        Args:
            function: Tensor code with fixed shapes and no host reads.
            arguments: Its positional arguments.
            plain_kernels: Whether to use ``PLAIN_KERNELS`` instead of ``self.kernels``.
            warmup_call_count: The number of eager calls before the capture.
        """
        if self._is_running or self._is_closed:
            with use_kernels(PLAIN_KERNELS) if plain_kernels else nullcontext():
                return function(*arguments)
        leaves, tree_spec = tree_flatten(arguments)
        key = (function, *map(_get_argument_key, leaves))
        call = _Call(function, leaves, tree_spec)
        branch_key = (function, *(leaf for leaf in leaves if isinstance(leaf, bool)))
        if self.kernels.gpu_kernels and not plain_kernels and branch_key not in self._verified_keys:
            self._verify_kernels(call)
            self._verified_keys.add(branch_key)
        run_eagerly = partial(self._run_eagerly, PLAIN_KERNELS if plain_kernels else self.kernels)

        if captured := self._get_valid_graph(key, call):
            return self._replay_graph(captured, call, run_eagerly)
        if self.graph_type:
            self._call_counts[key] += 1
            if len(self._call_counts) > MAX_SIGNATURE_COUNT:
                self._disable_graphs(
                    f"the arguments of {call.name} keep changing: there are more than {MAX_SIGNATURE_COUNT} "
                    "call signatures. Pass tensors of fixed shapes."
                )
            elif self._call_counts[key] > warmup_call_count:
                captured = self._capture_graph(self.graph_type(), call, run_eagerly)
        if captured is None:
            return run_eagerly(call)
        self._captured_calls[key] = captured
        return self._replay_graph(captured, call, run_eagerly)

    def close(self) -> None:
        """Free the graphs and run later calls without acceleration, so that tensors can change device."""
        self._is_closed = True
        self._release_graphs()

    def __reduce__(self) -> tuple[type["Executor"], tuple[()]]:
        """Copy or unpickle as a default executor, since the graphs address the original's tensors."""
        return Executor, ()

    def _release_graphs(self) -> None:
        self._captured_calls.clear()
        self._call_counts.clear()

    def _run_eagerly(self, kernels: KernelSettings, call: "_Call") -> Any:
        with self._enter_call(), use_kernels(kernels):
            return call.run_function()

    @contextmanager
    def _enter_call(self) -> Iterator[None]:
        self._is_running = True
        try:
            with self.graph_type.use_capture_stream() if self.graph_type else nullcontext():
                yield
        finally:
            self._is_running = False

    def _verify_kernels(self, call: "_Call") -> None:
        try:
            with self._enter_call():
                snapshot = StateSnapshot(call.record_state(), call.generators)
                gradient_error = verify_kernels(call.run_function, self.kernels, snapshot)
            self.gradient_error = max(gradient_error, self.gradient_error or 0)
        except VerificationError as error:
            self.kernels = PLAIN_KERNELS
            self._release_graphs()
            self._report_fallback(f"Using plain float32 kernels, since in {call.name} {error}.")

    def _get_valid_graph(self, key: Hashable, call: "_Call") -> "_CapturedCall | None":
        captured = self._captured_calls.get(key)
        if captured is None or (changed_path := captured.state.find_change()) is None:
            return captured
        del self._captured_calls[key], self._call_counts[key]
        self._short_lived_counts[key, changed_path] += 1
        if captured.replay_count >= MIN_USEFUL_REPLAY_COUNT:
            del self._short_lived_counts[key, changed_path]
        elif self._short_lived_counts[key, changed_path] >= MAX_SHORT_LIVED_GRAPHS:
            self._disable_graphs(
                f"{changed_path} is reassigned between calls of {call.name}. {IN_PLACE_HINT}"
            )
        return None

    def _capture_graph(
        self, graph: Graph, call: "_Call", run_eagerly: Callable[["_Call"], Any]
    ) -> "_CapturedCall | None":
        state, static_call = call.record_state(), call.clone_inputs()
        failure, host_rng_states, self.is_capturing = None, get_host_rng_states(), True
        try:
            outputs = graph.capture_function(partial(run_eagerly, static_call), static_call.generators)
        except Exception as error:
            failure = f"{call.name} cannot be captured. {describe_error(error)}."
        finally:
            self.is_capturing = False
        if changed_path := state.find_change():
            state.restore_python_values()
            failure = failure or f"{call.name} reassigns {changed_path}. {IN_PLACE_HINT}"
        if get_host_rng_states() != host_rng_states:
            failure = (
                failure or f"{call.name} samples random numbers on the host. Use its generator argument."
            )
        if failure:
            self._disable_graphs(failure)
            return None
        return _CapturedCall(graph, static_call, outputs, state)

    def _replay_graph(
        self, captured: "_CapturedCall", call: "_Call", run_eagerly: Callable[["_Call"], Any]
    ) -> Any:
        replay_index = captured.replay_count
        self.replay_count += 1
        if replay_index not in VERIFIED_REPLAYS and replay_index % VERIFICATION_PERIOD:
            return captured.replay_call(call)
        snapshot = StateSnapshot(captured.state, call.generators)
        outputs, differing_path = compare_replay(
            partial(captured.replay_call, call), partial(run_eagerly, call), snapshot
        )
        for optimizer in captured.state.optimizers:  # replays do not update .grad, which would be stale
            optimizer.zero_grad()
        if differing_path:
            self._disable_graphs(
                f"replay {replay_index} of {call.name} differs from an eager call in {differing_path}"
                f"{', and earlier replays may have differed' if replay_index > 1 else ''}. {IN_PLACE_HINT}"
            )
        return outputs

    def _disable_graphs(self, reason: str) -> None:
        self.graph_type = None
        self._release_graphs()
        self._report_fallback(f"Running without CUDA graphs, since {reason}")

    def _report_fallback(self, reason: str) -> None:
        self.fallback_reasons.append(reason)
        if ranks.get_rank() == 0:
            print(f"note: {reason}", flush=True)


class _Call:
    """A function and its flattened arguments."""

    def __init__(self, function: Callable[..., Any], leaves: list[Any], tree_spec: TreeSpec) -> None:
        self.function, self.leaves, self.tree_spec = function, leaves, tree_spec
        self.name = function.__name__.strip("_")
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.generators = [leaf for leaf in leaves if isinstance(leaf, torch.Generator)]

    def run_function(self) -> Any:
        return self.function(*tree_unflatten(self.leaves, self.tree_spec))

    def record_state(self) -> ReachableState:
        objects = [leaf for leaf in self.leaves if not isinstance(leaf, Tensor | torch.Generator)]
        return ReachableState([getattr(self.function, "__self__", None), *objects])

    def clone_inputs(self) -> "_Call":
        """Return the same call with cloned tensors and new generators."""
        leaves = tree_map_only(Tensor, torch.clone, self.leaves)
        leaves = tree_map_only(torch.Generator, lambda generator: torch.Generator(generator.device), leaves)
        return _Call(self.function, leaves, self.tree_spec)


class _CapturedCall:
    """A graph with its static inputs and outputs, and the state for which it is valid."""

    def __init__(self, graph: Graph, static_call: _Call, outputs: Any, state: ReachableState) -> None:
        self.graph, self.static_call, self.outputs, self.state = graph, static_call, outputs, state
        self.replay_count = 0

    def replay_call(self, call: _Call) -> Any:
        """Replay on the tensors of ``call``, and advance its generators as an eager call would."""
        for static_tensor, tensor in zip(self.static_call.tensors, call.tensors, strict=True):
            static_tensor.copy_(tensor)
        generator_pairs = list(zip(self.static_call.generators, call.generators, strict=True))
        for static_generator, generator in generator_pairs:
            static_generator.set_state(generator.get_state())
        self.graph.replay()
        self.replay_count += 1
        for static_generator, generator in generator_pairs:
            generator.set_state(static_generator.get_state())
        return tree_map_only(Tensor, torch.clone, self.outputs)


def _get_argument_key(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    if isinstance(leaf, torch.Generator):
        return torch.Generator
    return leaf if isinstance(leaf, SCALAR_TYPES) else ("id", id(leaf))
