"""Checks an accelerated call against a reference call from the same state."""

import random
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from modules.acceleration.kernels import PLAIN_KERNELS, KernelSettings, use_kernels
from modules.acceleration.state import ReachableState

NONDETERMINISTIC_TOLERANCE = 0.05
"""The relative tolerance for a nondeterministic graph. A deterministic one must match bitwise."""

GRADIENT_TOLERANCE = {"tf32": 0.1, "bfloat16": 0.3}
"""The relative tolerance for a gradient. Rounding flips some ReLUs, so it far exceeds the unit roundoff."""

UNIT_ROUNDOFF = {"tf32": 2**-11, "bfloat16": 2**-8}
SENSITIVITY_FACTOR = 3
GRADIENT_NORM_TOLERANCE = 0.6


class VerificationError(Exception):
    """An accelerated call does not reproduce the reference call."""


class StateSnapshot:
    """The values of the reachable tensors and of the generators, the default ones included."""

    def __init__(self, state: ReachableState, generators: Sequence[torch.Generator]) -> None:
        self.state, self.tensors = state, state.clone_tensors()
        generators = [*generators, torch.default_generator]
        if torch.cuda.is_initialized():
            generators.append(torch.cuda.default_generators[torch.cuda.current_device()])
        self._generator_states = [(generator, generator.get_state()) for generator in generators]

    def restore_values(self) -> None:
        """Reset the tensors and the generators to the recorded values."""
        self.state.restore_tensors(self.tensors)
        for generator, generator_state in self._generator_states:
            generator.set_state(generator_state)


def compare_replay(
    replay: Callable[[], Any], run_eagerly: Callable[[], Any], snapshot: StateSnapshot
) -> tuple[Any, str | None]:
    """Call ``replay`` and ``run_eagerly``, each from ``snapshot``, and keep the effects of the eager call.

    Returns:
        The outputs of the eager call, and the path of a tensor in which the replay differs, if there is one.
    """

    def run_from_snapshot(function: Callable[[], Any]) -> tuple[Any, dict[str, Tensor]]:
        snapshot.restore_values()
        outputs = function()
        leaves = enumerate(tree_leaves(outputs))
        tensors = {
            f"output {index}": leaf.detach().clone() for index, leaf in leaves if isinstance(leaf, Tensor)
        }
        return outputs, snapshot.state.clone_tensors() | tensors

    _, replayed = run_from_snapshot(replay)
    outputs, expected = run_from_snapshot(run_eagerly)
    if replayed.keys() != expected.keys():
        return outputs, "the number of outputs"
    differing_paths = _find_differences(replayed, expected)
    if differing_paths:
        is_deterministic = not _find_differences(replayed, run_from_snapshot(replay)[1])
        outputs, expected = run_from_snapshot(run_eagerly)
        differing_paths = [
            path
            for path in differing_paths
            if is_deterministic
            or not _compute_distance(replayed[path], expected[path])
            <= NONDETERMINISTIC_TOLERANCE * _compute_distance(expected[path], snapshot.tensors.get(path, 0))
        ]
    return outputs, next(iter(differing_paths), None)


def verify_kernels(function: Callable[[], Any], settings: KernelSettings, snapshot: StateSnapshot) -> float:
    """Compare each optimizer's first gradient in ``function`` under ``settings`` and the plain kernels.

    Some gradients are ill-conditioned, such as those through the 18 steps of an untrained cycle. So the
    tolerance grows with the plain gradient's sensitivity to weight noise of the size of the unit roundoff.
    The norms must agree regardless. No weight is updated, and an error of a plain call is not caught.

    Returns:
        The largest relative error of a parameter's gradient.

    Raises:
        VerificationError: If an error exceeds its tolerance, or the call under ``settings`` raises.
    """
    precision = "bfloat16" if settings.bfloat16 else "tf32"
    expected = _record_gradients(function, PLAIN_KERNELS, snapshot)
    try:
        actual = _record_gradients(function, settings, snapshot)
    except Exception as error:
        raise VerificationError(describe_error(error)) from error
    _perturb_parameters(snapshot.state, UNIT_ROUNDOFF[precision])
    perturbed = _record_gradients(function, PLAIN_KERNELS, snapshot)

    paths = {id(tensor): path for path, tensor in snapshot.state.tensors.items()}
    largest_error = 0.0
    for optimizer, gradients in expected.items():
        norms = {parameter: _compute_distance(gradient, 0) for parameter, gradient in gradients.items()}
        # A gradient that cancels to nearly zero is all rounding error, so its scale has a floor.
        min_scale = 0.1 * max(norms.values(), default=0) + 1e-12
        for parameter, gradient in gradients.items():
            actual_gradient = actual.get(optimizer, {}).get(parameter, torch.zeros_like(gradient))
            scale, actual_norm = max(norms[parameter], min_scale), _compute_distance(actual_gradient, 0)
            relative_error = _compute_distance(gradient, actual_gradient) / scale
            sensitivity = _compute_distance(gradient, perturbed[optimizer].get(parameter, 0)) / scale
            tolerance = GRADIENT_TOLERANCE[precision] + SENSITIVITY_FACTOR * sensitivity
            norm_error = abs(actual_norm - norms[parameter]) / max(scale, actual_norm)
            if not (relative_error <= tolerance and norm_error <= GRADIENT_NORM_TOLERANCE):
                raise VerificationError(
                    f"the gradient of {paths[id(parameter)]} has a relative error of {relative_error:.2g} "
                    f"(tolerance {tolerance:.2g}) and a norm of {actual_norm:.3g} "
                    f"(expected {norms[parameter]:.3g})"
                )
            largest_error = max(largest_error, relative_error)
    return largest_error


def get_host_rng_states() -> tuple[Any, ...]:
    """Return the states of the global generators whose samples a graph would keep as constants."""
    _, numpy_key, *numpy_position = np.random.get_state()
    return (
        random.getstate(),
        np.asarray(numpy_key).tobytes(),
        numpy_position,
        torch.get_rng_state().numpy().tobytes(),
    )


def describe_error(error: BaseException) -> str:
    """Return the type and first line of ``error``."""
    return f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"


class _StopRecording(BaseException):
    """Raised at an optimizer's second step, whose minibatch depends on priorities with rounding errors."""


def _record_gradients(
    function: Callable[[], Any], settings: KernelSettings, snapshot: StateSnapshot
) -> dict[torch.optim.Optimizer, dict[Tensor, Tensor]]:
    gradients: dict[torch.optim.Optimizer, dict[Tensor, Tensor]] = {}

    def record_step(optimizer: torch.optim.Optimizer) -> None:
        if optimizer in gradients:
            raise _StopRecording
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        gradients[optimizer] = {
            parameter: parameter.grad.clone() for parameter in parameters if parameter.grad is not None
        }

    for optimizer in snapshot.state.optimizers:
        vars(optimizer)["step"] = partial(record_step, optimizer)
    try:
        with use_kernels(settings), suppress(_StopRecording):
            function()
    finally:
        snapshot.state.restore_python_values()  # which removes record_step too
        snapshot.restore_values()
    return gradients


@torch.no_grad()
def _perturb_parameters(state: ReachableState, relative_std: float) -> None:
    for tensor in state.tensors.values():
        if isinstance(tensor, torch.nn.Parameter):
            rng = torch.Generator(tensor.device).manual_seed(tensor.numel())
            tensor.mul_(torch.empty_like(tensor).normal_(1, relative_std, generator=rng))


def _find_differences(first: dict[str, Tensor], second: dict[str, Tensor]) -> list[str]:
    return [path for path in first if not _is_identical(first[path], second[path])]


def _is_identical(first: Tensor, second: Tensor) -> bool:
    return first.equal(second) or (
        first.is_floating_point() and first.nan_to_num().equal(second.nan_to_num())
    )


def _compute_distance(first: Tensor, second: Tensor | float) -> float:
    return (first.double() - (second.double() if isinstance(second, Tensor) else second)).norm().item()
