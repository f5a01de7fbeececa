"""Upgrades format 1 checkpoints, in which a representation held every shared network, used or not."""

from collections.abc import Callable
from typing import Any

import torch

from modules.core.optimization import get_optimizer_parameters
from modules.networks.representation import SHARED_NETWORKS, Representation


def remove_unused_networks(
    checkpoint: dict[str, Any],
    representation: Representation,
    build_optimizers: Callable[[], dict[str, torch.optim.Optimizer]],
) -> None:
    """Remove from ``checkpoint`` the weights and optimizer entries of networks that ``representation`` lacks.

    No loss reached those networks, so they hold nothing that was learned.
    """
    weights = checkpoint["state_dict"]
    unused_names = [name for name in SHARED_NETWORKS if getattr(representation, name) is None]
    prefixes = tuple(f"representation.{name}." for name in unused_names)
    if not (unused_keys := [key for key in weights if key.startswith(prefixes)]):
        return
    for key in unused_keys:
        del weights[key]
    if "optimizer_states" not in checkpoint:
        return

    # An optimizer's state identifies parameters by position, so the stored layout is rebuilt to find them.
    with torch.random.fork_rng(devices=[]):
        representation.build_networks(*unused_names)
    stored_optimizers = build_optimizers()
    for name in unused_names:
        setattr(representation, name, None)
    optimizers = build_optimizers()
    for name, state in zip(optimizers, checkpoint["optimizer_states"], strict=True):
        used_parameters = set(get_optimizer_parameters(optimizers[name]))
        for group, stored_group in zip(
            state["param_groups"], stored_optimizers[name].param_groups, strict=True
        ):
            pairs = zip(group["params"], stored_group["params"], strict=True)
            group["params"] = [index for index, parameter in pairs if parameter in used_parameters]
