"""Classifies the spaces of a Gymnasium environment, and rejects those that no method supports."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from datamodules.runtime.errors import UserError

MAX_BOUND = 1e15
"""A bound of this magnitude, such as ``sys.maxsize`` or the float32 maximum, is treated as infinite."""

MIN_IMAGE_SIZE = 8
"""The minimum height and width of an image with a channel axis."""

MIN_GRAYSCALE_SIZE = 32
"""The minimum height and width without a channel axis. A smaller matrix is likely a feature table."""

KeyPath = tuple[Any, ...]
"""The keys and indices that select a subspace of nested Dict and Tuple spaces."""


def has_finite_bounds(box: spaces.Box) -> bool:
    """Return whether every bound is below ``MAX_BOUND`` and, for floats, below the maximum of the dtype."""
    limit = min(MAX_BOUND, float(np.finfo(str(box.dtype)).max)) if box.low.dtype.kind == "f" else MAX_BOUND
    return bool((np.abs(np.array([box.low, box.high], np.float64)) < limit).all())


def find_height_axis(space: Space) -> int | None:
    """Return the height axis of an image space, or None for any other space.

    The next axis is the width, and all remaining axes are channels.
    """
    if not isinstance(space, spaces.Box) or len(space.shape) < 2:
        return None
    shape = space.shape
    if space.dtype == np.uint8 and shape[2:] in ((), (1,), (3,)):
        return 0
    if len(shape) == 2:
        return 0 if min(shape) >= MIN_GRAYSCALE_SIZE and has_finite_bounds(space) else None
    sizes = [sorted(shape[axis : axis + 2]) for axis in range(len(shape) - 1)]
    # The adjacent axes with the largest shorter side. Among equals, those closest to a square.
    axis = max(range(len(sizes)), key=lambda index: (sizes[index][0], -sizes[index][1]))
    return axis if sizes[axis][0] >= MIN_IMAGE_SIZE else None


def is_image(space: Space) -> bool:
    return find_height_axis(space) is not None


def get_children(space: Space) -> dict[Any, Space]:
    """Return the subspaces of a Dict or a Tuple by key or index. Any other space has none."""
    if isinstance(space, spaces.Dict):
        return dict(space.spaces)
    return dict(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else {}


def find_subspace(name: str, space: Space, observation_key: str | int) -> tuple[KeyPath, Space]:
    """Return the path and the subspace that the dotted ``observation_key`` selects in task ``name``."""
    subspaces = {_format_path(path): (path, subspace) for path, subspace in _iter_subspaces(space) if path}
    if str(observation_key) not in subspaces:
        choices = f"Its keys are {', '.join(subspaces)}" if subspaces else "It is not a Dict or a Tuple"
        raise UserError(
            f"The observation of {name} has no env.observation_key '{observation_key}'. {choices}."
        )
    return subspaces[str(observation_key)]


def validate_action_space(name: str, space: Space) -> None:
    """Raise ``UserError`` unless the action ``space`` of task ``name`` is discrete or a bounded float Box."""
    is_rescalable = (
        isinstance(space, spaces.Box)
        and space.low.dtype.kind == "f"
        and space.low.size > 0
        and has_finite_bounds(space)
    )
    if not (isinstance(space, spaces.Discrete) or is_rescalable):
        raise UserError(
            f"{name}'s actions must be Discrete or a bounded Box of floats, with bounds below {MAX_BOUND:g} "
            f"in magnitude, not {format_space(space)}."
        )


def validate_observation_space(name: str, space: Space, flatten: bool) -> None:
    """Raise ``UserError`` unless the ``space`` of task ``name`` converts to frames or a fixed-length state.

    Args:
        flatten: Whether images may be flattened into the state.
    """
    if is_image(space) and not flatten:
        assert isinstance(space, spaces.Box)
        if not has_finite_bounds(space):
            raise UserError(
                f"{name}'s image {format_space(space)} needs finite bounds to be scaled to uint8. "
                "Declare them, or set env.flatten to true to use it as a state."
            )
        return
    image_keys = [_format_path(path) for path, subspace in _iter_subspaces(space) if is_image(subspace)]
    if image_keys and not flatten:
        raise UserError(
            f"{name}'s observation contains an image under {', '.join(image_keys)}. Select one entry with "
            "env.observation_key, or set env.flatten to true to use all entries as a state."
        )
    try:
        state_size = spaces.flatdim(space)
    except (ValueError, NotImplementedError):
        state_size = 0
    if not state_size:
        hint = " Select one entry with env.observation_key." if get_children(space) else ""
        raise UserError(
            f"{name}'s observation must have a fixed, nonzero size, not {format_space(space)}.{hint}"
        )


def format_space(space: Space) -> str:
    """Return the space's repr on one line."""
    return " ".join(repr(space).split())


def _iter_subspaces(space: Space, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Space]]:
    yield path, space
    for key, child in get_children(space).items():
        yield from _iter_subspaces(child, (*path, key))


def _format_path(path: KeyPath) -> str:
    return ".".join(map(str, path))
