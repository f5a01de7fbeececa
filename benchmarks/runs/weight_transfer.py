"""Initializes a new agent with those weights of another run that match by name and shape."""

from collections import Counter
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm  # the only common base class of the BatchNorm layers

from benchmarks.runs.init_source import InitSource, read_source_weights
from datamodules.runtime.errors import UserError
from modules.core.agent import Agent
from modules.networks.representation import Representation
from modules.objectives import Objective
from modules.world.normalizer import Normalizer


def select_matching_weights(agent: Agent, source: InitSource) -> dict[str, Tensor]:
    """Return the tensors of ``source`` that match ``agent``, which may be on the meta device.

    A layer matches as a whole, so that a bias is not taken without its weight.

    Raises:
        UserError: If no weight matrix matches.
    """
    weights, selected = read_source_weights(source), dict[str, Tensor]()
    for layer in _iterate_layers(agent):
        if all(name in weights and weights[name].shape == tensor.shape for name, tensor in layer.items()):
            selected |= {name: weights[name] for name in layer}
    if not any(tensor.ndim > 1 for tensor in selected.values()):
        raise UserError(
            f"No layer of init_from={source['path']} matches this {type(agent).__name__} by name and shape. "
            "Use a method with the same networks and sizes."
        )
    return selected


@torch.no_grad()
def transfer_weights(agent: Agent, source: InitSource) -> str:
    """Copy the matching weights of ``source`` into the newly built ``agent``, and return their summary."""
    selected, tensors = select_matching_weights(agent, source), agent.state_dict(keep_vars=True)
    if name := next((name for name, tensor in selected.items() if not tensor.isfinite().all()), None):
        raise UserError(f"{name} in init_from={source['path']} is not finite.")
    online_by_target_id = {
        id(target_tensor): online_tensor
        for target, online in _find_target_networks(agent, agent)
        for target_tensor, online_tensor in zip(_list_tensors(target), _list_tensors(online), strict=True)
    }
    loaded_ids = set()
    for name, weight in selected.items():
        if id(tensors[name]) not in online_by_target_id:
            loaded_ids.add(id(tensors[name].copy_(weight)))
    for name, weight in selected.items():  # a policy file may hold only a target network
        online = online_by_target_id.get(id(tensors[name]))
        if online is not None and id(online) not in loaded_ids:
            loaded_ids.add(id(online.copy_(weight)))
    for tensor in tensors.values():
        if id(online := online_by_target_id.get(id(tensor))) in loaded_ids:
            tensor.copy_(online)

    loaded_counts, total_counts = Counter[str](), Counter[str]()
    for layer in _iterate_layers(agent):
        for name, tensor in layer.items():
            if id(tensor) not in online_by_target_id:
                submodule_name = _get_submodule_name(agent, name)
                total_counts[submodule_name] += 1
                loaded_counts[submodule_name] += id(tensor) in loaded_ids
    loaded = [f"{name} {count}/{total_counts[name]}" for name, count in loaded_counts.items() if count]
    new_names = [name for name, count in loaded_counts.items() if not count]
    new_text = f" Newly initialized: {', '.join(new_names)}." if new_names else ""
    return f"Loaded tensors from {source['path']}: {', '.join(loaded)}.{new_text}"


def _iterate_layers(agent: Agent) -> Iterator[dict[str, Tensor]]:
    """Yield the parameters and normalization statistics of each layer, by name.

    The other buffers are the state of a run: counters, flags, schedules and exploration noise.
    """
    stored_names = agent.state_dict().keys()
    for prefix, module in agent.named_modules(remove_duplicate=False):
        layer: dict[str, Tensor] = dict(module.named_parameters(prefix, recurse=False))
        if isinstance(module, Agent | Objective):
            yield from ({name: parameter} for name, parameter in layer.items())
        elif layer or isinstance(module, Normalizer | _BatchNorm):
            buffers = module.named_buffers(prefix, recurse=False)
            yield layer | {
                name: buffer
                for name, buffer in buffers
                if name in stored_names and buffer.is_floating_point()
            }


def _find_target_networks(agent: Agent, parent: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yield each frozen network below ``parent`` with its online network.

    That is the sibling ``X`` of ``target_X``, or else the trainable network whose initial weights it has.
    """
    for name, child in parent.named_children():
        online = None
        if list(child.parameters()) and not _is_trainable(child):
            sibling = getattr(parent, name.removeprefix("target_"), None)
            if isinstance(sibling, nn.Module) and _is_trainable(sibling) and _has_same_shapes(child, sibling):
                online = sibling
            else:
                online = next((module for module in agent.modules() if _is_copy(child, module)), None)
        if online is None:
            yield from _find_target_networks(agent, child)
        else:
            yield child, online


def _list_tensors(module: nn.Module) -> list[Tensor]:
    return [value for value in module.state_dict(keep_vars=True).values() if isinstance(value, Tensor)]


def _is_trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())


def _has_same_shapes(first: nn.Module, second: nn.Module) -> bool:
    return [tensor.shape for tensor in _list_tensors(first)] == [
        tensor.shape for tensor in _list_tensors(second)
    ]


def _is_copy(target: nn.Module, online: nn.Module) -> bool:
    return (
        _is_trainable(online)
        and _has_same_shapes(target, online)
        and all(map(torch.equal, _list_tensors(target), _list_tensors(online)))
    )


def _get_submodule_name(agent: Agent, tensor_name: str) -> str:
    parts = tensor_name.split(".")
    is_container = isinstance(getattr(agent, parts[0]), Representation | nn.ModuleDict)
    return ".".join(parts[: 1 + is_container])
