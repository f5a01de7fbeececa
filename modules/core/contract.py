"""Checks that a user's agent implements the parts of ``Agent`` that training and ``policy.pt`` rely on.

The methods are called on a CPU copy of the agent, so the checks change no weight and no other state.
"""

import inspect
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch.utilities.seed import isolate_rng
from torch import Tensor, nn

from datamodules import EnvSpec
from datamodules.envs.episode import PolicyState
from datamodules.runtime.errors import UserError
from modules.acceleration.executor import Executor
from modules.acceleration.host_reads import observe_operators

if TYPE_CHECKING:
    from modules.core.agent import Agent

ACT_PARAMETERS = ("observations", "rng", "explore", "policy_states")


def validate_agent_class(agent_class: type["Agent"]) -> None:
    """Raise ``UserError`` unless a run can instantiate ``agent_class`` from its options."""
    name = agent_class.__name__
    if abstract_names := sorted(agent_class.__abstractmethods__):
        raise UserError(f"{name} must implement {', '.join(abstract_names)}.")
    signature = inspect.signature(agent_class.__init__)
    has_other_name = "spec" not in signature.parameters and any(
        parameter.annotation in (EnvSpec, "EnvSpec") for parameter in signature.parameters.values()
    )
    if has_other_name or not _accepts_arguments(signature, None, spec=None):
        raise UserError(f"{name}.__init__ must take the argument spec, and pass it to super().__init__.")
    if not _accepts_arguments(signature, None, compile=False):
        raise UserError(
            f"{name}.__init__ must take **kwargs, and pass them to super().__init__: every run sets compile."
        )


def validate_agent(agent: "Agent") -> None:
    """Raise ``UserError``, naming the missing or wrong part, if ``agent`` breaks the contract.

    The methods of a built-in class are not called, since the test suite runs :func:`probe_agent` on each.
    """
    name = type(agent).__name__
    _validate_policy_module_names(agent)
    signature = inspect.signature(agent.act)
    try:
        signature.bind(*ACT_PARAMETERS)
    except TypeError:
        raise UserError(
            f"{name}.act must take ({', '.join(ACT_PARAMETERS)}), not ({', '.join(signature.parameters)})."
        ) from None
    if all(_is_minibatch_default(agent, method) for method in ("learn", "run_updates", "sample_and_update")):
        raise UserError(f"{name} must implement sample_and_update or run_updates.")
    if next(agent.parameters(), None) is None:
        raise UserError(f"{name} has no parameters. Create its networks in __init__, as attributes.")
    if not type(agent).__module__.startswith("modules.algorithms."):
        probe_agent(agent)


def probe_agent(agent: "Agent") -> None:
    """Call ``act`` and ``build_optimizers`` on a copy of ``agent``, and validate their results.

    An exception in them is left for training to raise if the copy could have caused it: the copy has no
    Trainer, and the copy of an agent on the meta device has zeros for weights.
    """
    is_meta = next(agent.parameters()).is_meta
    with isolate_rng(include_cuda=False), torch.device("cpu"):
        try:
            copy = _copy_to_cpu(agent)
        except Exception:  # an attribute that cannot be copied does not break the contract
            return
        # The batch size differs from the action dimension, so that a transposed result is detected.
        for batch_size, explore in (3 if agent.spec.actions == 2 else 2, False), (1, False), (1, True):
            _probe_act(copy, batch_size, explore, reports_exceptions=not (is_meta or explore))
        _probe_optimizers(copy)


def _accepts_arguments(signature: inspect.Signature, *args: Any, **kwargs: Any) -> bool:
    try:
        signature.bind_partial(*args, **kwargs)
    except TypeError:
        return False
    return True


def _is_minibatch_default(agent: "Agent", method_name: str) -> bool:
    """Return whether ``agent`` inherits ``method_name`` unchanged from ``MinibatchAgent``."""
    return getattr(getattr(agent, method_name, None), "__qualname__", "") == f"MinibatchAgent.{method_name}"


def _validate_policy_module_names(agent: "Agent") -> None:
    name, module_names = type(agent).__name__, getattr(agent, "policy_module_names", None)
    children = ", ".join(child for child, _ in agent.named_children()) or "none"
    if not (isinstance(module_names, tuple | list) and all(isinstance(item, str) for item in module_names)):
        actual = "" if module_names is None else f", not {module_names!r:.80}"
        raise UserError(
            f"{name}.policy_module_names must be a tuple of the names of the submodules that act uses"
            f"{actual}. Its submodules: {children}."
        )
    submodule_names = {path for path, _ in agent.named_modules(remove_duplicate=False) if path}
    for module_name in module_names:
        if module_name not in submodule_names:
            raise UserError(
                f"{name}.policy_module_names lists '{module_name}', which is not a submodule. "
                f"Its submodules: {children}."
            )


def _copy_to_cpu(agent: "Agent") -> "Agent":
    """Return a deep copy of ``agent`` without graphs, on the CPU. A meta tensor becomes zeros."""
    replacements: dict[int, Any] = {id(agent.executor): Executor()}
    for tensor in chain(agent.parameters(), agent.buffers()):
        if tensor.device.type != "cpu":
            values = (
                torch.zeros(tensor.shape, dtype=tensor.dtype) if tensor.is_meta else tensor.detach().cpu()
            )
            is_parameter = isinstance(tensor, nn.Parameter)
            replacements[id(tensor)] = nn.Parameter(values, tensor.requires_grad) if is_parameter else values
    return deepcopy(agent, replacements).cpu()


def _probe_act(agent: "Agent", batch_size: int, explore: bool, reports_exceptions: bool) -> None:
    name, spec = type(agent).__name__, agent.spec
    shape = (batch_size, *spec.observation_shape)
    observations = torch.ones(shape, dtype=torch.uint8 if spec.pixels else torch.float32)
    if any(tensor.is_cuda for tensor in vars(agent).values() if isinstance(tensor, Tensor)):
        reports_exceptions = False  # it is neither a parameter nor a buffer, so the copy did not move it
    try:
        with torch.no_grad(), _record_storage_reads() as storages:
            actions = agent.act(
                observations, torch.Generator(), explore, [PolicyState() for _ in observations]
            )
    except Exception as error:
        if not reports_exceptions:
            return
        frames = traceback.extract_tb(error.__traceback__)
        frame = next((frame for frame in reversed(frames) if frame.name == "act"), frames[-1])
        raise UserError(
            f"{name}.act failed on {observations.dtype} observations of shape {shape}, at {frame.filename}:"
            f"{frame.lineno}. {type(error).__name__}: {' '.join(str(error).split())}"
        ) from error

    expected_shape = (batch_size,) if spec.discrete else (batch_size, spec.actions)
    dtypes = (torch.int64, torch.int32) if spec.discrete else (torch.float32, torch.float64)
    if not (isinstance(actions, Tensor) and actions.shape == expected_shape and actions.dtype in dtypes):
        is_tensor = isinstance(actions, Tensor)
        actual = f"{actions.dtype} of shape {tuple(actions.shape)}" if is_tensor else type(actions).__name__
        raise UserError(
            f"{name}.act must return a {dtypes[0]} tensor of shape {expected_shape} for observations of "
            f"shape {shape} and explore={explore}, not {actual}."
        )
    if not explore:  # a saved policy does not explore
        _validate_used_weights(agent, storages)


@contextmanager
def _record_storage_reads() -> Iterator[set[int]]:
    """Yield a set that collects the address of each storage whose values an operator of the block reads."""
    storages: set[int] = set()

    def run_operator(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__
        if not (name.startswith("new_") or name.endswith("_like")):  # these read only a shape and a dtype
            for argument in (*args, *kwargs.values()):
                items = argument if isinstance(argument, list | tuple) else [argument]
                storages.update(_get_address(item) for item in items if isinstance(item, Tensor))
        return operator(*args, **kwargs)

    with observe_operators(run_operator, on_host_read=lambda _: None):
        yield storages


def _get_address(tensor: Tensor) -> int:
    """Return the address of the storage of ``tensor``, which its views share. It is 0 without a storage."""
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0


def _validate_used_weights(agent: "Agent", used_storages: set[int]) -> None:
    """Reject an entry of the state dict that is in ``used_storages``, but which ``policy.pt`` would omit."""
    saved_storages = {0, *map(_get_address, agent.get_policy_state_dict().values())}
    for key, value in agent.state_dict().items():
        if isinstance(value, Tensor) and _get_address(value) in used_storages - saved_storages:
            module_name, dot, _ = key.partition(".")
            remedy = (
                f"Add '{module_name}' to policy_module_names"
                if dot
                else "Move it into one of policy_module_names, or make a constant a non-persistent buffer"
            )
            raise UserError(f"{type(agent).__name__}.act uses {key}, which policy.pt would omit. {remedy}.")


def _probe_optimizers(agent: "Agent") -> None:
    try:
        optimizers = agent.build_optimizers()
    except Exception:  # it may need the Trainer, and training calls it before the first step
        return
    if not isinstance(optimizers, dict):
        actual = type(optimizers).__name__
    elif keys := [key for key, value in optimizers.items() if not isinstance(value, torch.optim.Optimizer)]:
        actual = f"a dict with {type(optimizers[keys[0]]).__name__} under {keys[0]!r}"
    else:
        return
    raise UserError(
        f"{type(agent).__name__}.build_optimizers must return a dict of optimizers by name, not {actual}."
    )
