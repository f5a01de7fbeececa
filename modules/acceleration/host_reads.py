"""Observes, on any device, the operations that would launch a kernel or synchronize with a GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

TRANSFER_METHODS = (Tensor.cpu, Tensor.tolist, Tensor.numpy)
"""On a CPU these call no ATen operator, so a dispatch mode cannot observe them."""

MASKED_INDEXING_OPERATORS = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default)

type OperatorHandler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]


@contextmanager
def observe_operators(run_operator: OperatorHandler, on_host_read: Callable[[str], None]) -> Iterator[None]:
    """Intercept the tensor operations of the block.

    Args:
        run_operator: Called with each ATen operator that is not a view, its arguments and its keyword
            arguments. It must run the operator and return the result.
        on_host_read: Called first with the name of each operation that reads tensor values on the host.
    """

    class TransferMode(TorchFunctionMode):
        host_copy: Tensor | None = None

        def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            is_transfer = function in TRANSFER_METHODS and args[0] is not self.host_copy
            if is_transfer:
                on_host_read(function.__name__)
            result = function(*args, **kwargs or {})
            if function is Tensor.cpu:  # so that x.cpu().numpy() counts as one read
                self.host_copy = result
            return result

    class OperatorMode(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if _reads_values(operator, args):
                on_host_read("item" if operator is aten._local_scalar_dense.default else str(operator))
            if (
                operator.is_view
                or torch.Tag.inplace_view in operator.tags
                or operator.namespace == "profiler"
            ):
                return operator(*args, **kwargs or {})
            return run_operator(operator, args, kwargs or {})

    with TransferMode(), OperatorMode():
        yield


def _reads_values(operator: Any, args: tuple[Any, ...]) -> bool:
    if operator in MASKED_INDEXING_OPERATORS:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if operator is aten.one_hot.default:  # with num_classes, only a CPU validates the indices
        return len(args) == 1
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags))
