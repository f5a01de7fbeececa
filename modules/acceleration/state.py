"""The Python values and tensors that a function can reach from its object and arguments.

A class configures the traversal with two optional tuples of attribute names:

- ``host_only_attributes`` are never used by captured code, and are skipped.
- ``unsnapshotted_attributes`` are large tensors that an update does not modify. They are not copied.
"""

import operator
from collections.abc import Iterable
from itertools import compress
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

MODULE_CONTAINERS = ("_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
SKIPPED_MODULE_ATTRIBUTES = vars(nn.Module()).keys() - {*MODULE_CONTAINERS, "training"}
SCALAR_TYPES = (bool, int, float, str)

MAX_OBJECT_DEPTH = 2
"""The traversal depth for objects other than modules and optimizers. It bounds the traversal of a logger."""

type Container = dict[Any, Any] | list[Any]


class ReachableState:
    """A record of every attribute, item and tensor address that is reachable from ``roots``.

    These values are constants of a captured graph, which is valid while :meth:`find_change` returns None.

    Attributes:
        tensors: The tensors that a step may modify, by path.
        optimizers: The reachable optimizers.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.optimizers: list[torch.optim.Optimizer] = []
        self._all_tensors: dict[str, Tensor] = {}
        self._containers: dict[str, Container] = {}
        self._entry_paths: list[str] = []
        self._entry_containers: list[Container] = []
        self._entry_keys: list[Any] = []
        self._visited_ids: set[int] = set()
        for index, root in enumerate(roots):
            self._visit_value(root, f"{type(root).__name__}{index or ''}", object_depth=0)
        self._entry_values = self._read_entries()
        self._container_copies = [container.copy() for container in self._containers.values()]
        self._container_lengths = list(map(len, self._container_copies))
        self._addresses = list(map(Tensor.data_ptr, self._all_tensors.values()))

    def find_change(self) -> str | None:
        """Return the path of a value that was replaced or a tensor that was reallocated, if there is one."""
        # This runs before every replay, so each comparison is one pass in C unless something has changed.
        if (lengths := list(map(len, self._containers.values()))) != self._container_lengths:
            return _find_first_difference(self._containers, lengths, self._container_lengths)
        try:
            values = self._read_entries()
        except KeyError as error:
            return str(error)
        if not all(map(operator.is_, values, self._entry_values)):
            for path, value, recorded in zip(self._entry_paths, values, self._entry_values, strict=True):
                is_equal_scalar = (
                    isinstance(value, SCALAR_TYPES)
                    and isinstance(recorded, SCALAR_TYPES)
                    and value == recorded
                )
                if value is not recorded and not is_equal_scalar:
                    return path
        if (addresses := list(map(Tensor.data_ptr, self._all_tensors.values()))) != self._addresses:
            return _find_first_difference(self._all_tensors, addresses, self._addresses)
        return None

    def restore_python_values(self) -> None:
        """Undo every assignment to a recorded container."""
        for container, contents in zip(self._containers.values(), self._container_copies, strict=True):
            container.clear()
            container.extend(contents) if isinstance(container, list) else container.update(contents)

    def clone_tensors(self) -> dict[str, Tensor]:
        """Return a copy of each tensor of ``self.tensors``, by path."""
        return {path: tensor.detach().clone() for path, tensor in self.tensors.items()}

    def restore_tensors(self, values: dict[str, Tensor]) -> None:
        """Copy ``values``, a result of :meth:`clone_tensors`, back in place."""
        for path, tensor in self.tensors.items():
            tensor.detach().copy_(values[path])

    def _read_entries(self) -> list[Any]:
        return list(map(operator.getitem, self._entry_containers, self._entry_keys))

    def _visit_value(self, value: Any, path: str, object_depth: int, owner: Any = None) -> None:
        """Record ``value`` recursively under ``path``. For a ``__dict__``, ``owner`` is its object."""
        if id(value) in self._visited_ids:
            return
        self._visited_ids.add(id(value))
        if isinstance(value, Tensor):
            self._all_tensors[path] = value
            if 0 not in value.stride():  # a broadcast view cannot be written to
                self.tensors[path] = value
        elif isinstance(value, tuple):
            for index, item in enumerate(value):
                self._visit_value(item, f"{path}.{index}", object_depth)
        elif isinstance(value, dict | list):
            self._visit_container(value, path, object_depth, owner)
        elif isinstance(value, nn.Module | torch.optim.Optimizer):
            if isinstance(value, torch.optim.Optimizer):
                self.optimizers.append(value)
            self._visit_value(vars(value), path, object_depth, owner=value)
        elif (
            hasattr(value, "__dict__")
            and not isinstance(value, type | FunctionType | MethodType | ModuleType)
            and object_depth < MAX_OBJECT_DEPTH
        ):
            self._visit_value(vars(value), path, object_depth + 1, owner=value)

    def _visit_container(self, container: Container, path: str, object_depth: int, owner: Any) -> None:
        self._containers[f"{path}#{len(self._containers)}" if path in self._containers else path] = container
        skipped_keys = set(getattr(type(owner), "host_only_attributes", ()))
        if isinstance(owner, nn.Module):
            skipped_keys |= SKIPPED_MODULE_ATTRIBUTES
        for index, key in enumerate(container if isinstance(container, dict) else range(len(container))):
            if key in skipped_keys:
                continue
            item_path = f"{path}.{key if isinstance(key, str | int) else index}"
            self._entry_paths.append(item_path)
            self._entry_containers.append(container)
            self._entry_keys.append(key)
            if isinstance(owner, nn.Module) and key in MODULE_CONTAINERS:
                self._visit_value(container[key], path, object_depth)
            else:
                self._visit_value(container[key], item_path, object_depth)
        for name in getattr(type(owner), "unsnapshotted_attributes", ()):
            self.tensors.pop(f"{path}.{name}", None)


def _find_first_difference(paths: Iterable[str], actual: list[int], expected: list[int]) -> str:
    differences = map(operator.ne, actual, expected)
    return next(compress(paths, differences)).partition("#")[0]
