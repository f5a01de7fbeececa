"""Collective operations over ``torch.distributed``. Each is a no-op when the world size is 1."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, distributed
from torch.utils._pytree import tree_map  # PyTorch has no public equivalent


def get_world_size() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def get_rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def get_local_shard(batch: Tensor, axis: int = 0) -> Tensor:
    """Return this rank's shard along ``axis`` of a ``batch`` that is identical on all ranks."""
    return batch if get_world_size() == 1 else batch.tensor_split(get_world_size(), axis)[get_rank()]


def sample_local_shard[Value](
    sample_fn: Callable[[int, torch.Generator], Value], batch_size: int, rng: torch.Generator
) -> Value:
    """Return this rank's shard of every tensor in ``sample_fn(batch_size, rng)``.

    A second call with ``batch_size + 1`` identifies the batch axis of each tensor. A tensor without one is
    returned unsharded.
    """
    full_batch = sample_fn(batch_size, rng)
    if get_world_size() == 1:
        return full_batch

    def shard_tensor(tensor: Tensor, larger_tensor: Tensor) -> Tensor:
        batch_axes = [axis for axis in range(tensor.ndim) if tensor.shape[axis] != larger_tensor.shape[axis]]
        return get_local_shard(tensor, batch_axes[0]) if batch_axes else tensor

    return tree_map(shard_tensor, full_batch, sample_fn(batch_size + 1, torch.Generator(rng.device)))


def broadcast_from_rank_zero[Value](compute_fn: Callable[[], Value]) -> Value:
    """Call ``compute_fn`` on rank 0 and return its result on all ranks. It should contain no tensors."""
    objects: list[Any] = [compute_fn() if get_rank() == 0 else None]
    if get_world_size() > 1:
        with _translate_collective_errors():
            distributed.broadcast_object_list(objects, src=0)
    return objects[0]


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite ``tensors`` in place with their values on rank 0."""
    for tensor in tensors if get_world_size() > 1 else ():
        with _translate_collective_errors():
            contiguous = tensor.detach().contiguous()
            distributed.broadcast(contiguous, src=0)
        tensor.detach().copy_(contiguous)


def all_reduce_mean_(tensors: list[Tensor]) -> None:
    """Replace each of ``tensors`` in place with its mean over the ranks, in one all-reduce."""
    if get_world_size() > 1 and tensors:
        flat_buffer = torch.cat([tensor.flatten() for tensor in tensors]) / get_world_size()
        with _translate_collective_errors():
            distributed.all_reduce(flat_buffer)
        for tensor, mean in zip(
            tensors, flat_buffer.split([tensor.numel() for tensor in tensors]), strict=True
        ):
            tensor.copy_(mean.view(tensor.shape))


def differentiable_all_reduce_mean(value: Tensor) -> Tensor:
    """Return the mean of the loss ``value`` over the ranks.

    Once the optimizer step has averaged the gradients over the ranks, they equal those of the full batch.
    """
    if get_world_size() == 1:
        return value

    def compute_rank_mean(tensor: Tensor) -> Tensor:
        all_reduce_mean_([copy := tensor.detach().clone()])
        return copy

    result = compute_rank_mean(value) + (value - value.detach())
    result.register_hook(compute_rank_mean)
    return result


def gather(shard: Tensor) -> Tensor:
    """Concatenate the ``shard`` of every rank along the first axis. The result is not differentiable."""
    if get_world_size() == 1:
        return shard
    shards = [torch.empty_like(shard) for _ in range(get_world_size())]
    with _translate_collective_errors():
        distributed.all_gather(shards, shard.contiguous())
    return torch.cat(shards)


def all_reduce_any(flags: list[bool], device: torch.device) -> list[bool]:
    """Return the logical OR of each of ``flags`` over the ranks, reduced on ``device``."""
    if get_world_size() == 1:
        return flags
    flag_means = torch.tensor(flags, dtype=torch.float32, device=device)
    all_reduce_mean_([flag_means])
    return (flag_means > 0).tolist()


@contextmanager
def _translate_collective_errors() -> Iterator[None]:
    """Re-raise the ``RuntimeError`` of a failed collective operation as a ``ConnectionError``."""
    try:
        yield
    except RuntimeError as error:
        raise ConnectionError(
            f"Collective operation failed on rank {get_rank()} of {get_world_size()}: {error}"
        ) from error
