"""``model.ckpt``, which holds every network of a run's final agent."""

import hashlib
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from callbacks import Checkpoints
from datamodules.runtime.errors import UserError
from datamodules.runtime.files import open_atomic
from modules.core.agent import Agent

MODEL_FILE_NAME = "model.ckpt"
POLICY_FILE_NAME = "policy.pt"


def save_model(agent: Agent, directory: Path) -> str:
    """Write the model checkpoint of ``agent`` to ``directory``, and return the SHA-256 of the file."""
    with open_atomic(directory / MODEL_FILE_NAME) as file:
        torch.save(agent.get_model_checkpoint(), file)
    return compute_file_sha256(directory / MODEL_FILE_NAME)


def compute_file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_tensor_file(path: Path, mmap: bool = False) -> Any:
    """Load the tensors and plain data in ``path`` without unpickling any other object."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError, ValueError):
        raise UserError(f"{path} is damaged, or contains more than tensors and settings.") from None


def find_model_checkpoint(
    directory: Path, model_sha256: str | None, policy_weights: dict[str, Tensor]
) -> dict[str, Any] | None:
    """Return the checkpoint in ``directory`` of the agent whose policy has ``policy_weights``, if any.

    Args:
        directory: The directory of the policy file.
        model_sha256: The hash of ``model.ckpt`` that the policy file records. Format 1 has none, and its
            agent is in the final ``checkpoint.ckpt`` if the run kept that.
        policy_weights: The weights in the policy file.
    """
    path = directory / (MODEL_FILE_NAME if model_sha256 else Checkpoints.FILE_NAME)
    if not path.is_file() or (model_sha256 and compute_file_sha256(path) != model_sha256):
        return None
    try:
        checkpoint = load_tensor_file(path, mmap=True)
        weights = checkpoint["state_dict"]
        if not all(torch.equal(weights[name], weight) for name, weight in policy_weights.items()):
            return None
        return {key: value for key, value in checkpoint.items() if key != "optimizer_states"}
    except (UserError, AttributeError, IndexError, KeyError, TypeError):
        return None


def remove_unloaded_networks(agent: nn.Module, loaded_names: set[str]) -> None:
    """Delete each submodule of ``agent`` that has no state dict entry in ``loaded_names``.

    A parameter outside those submodules, such as a temperature, becomes NaN, since acting may read its dtype.
    """
    state_dict = agent.state_dict(keep_vars=True)
    loaded_ids = {id(state_dict[name]) for name in loaded_names}  # a shared layer has several names

    def prune_module(module: nn.Module) -> None:
        for parameter in module.parameters(recurse=False):
            if id(parameter) not in loaded_ids:
                parameter.detach().fill_(torch.nan)
        for name, child in list(module.named_children()):
            is_loaded = [id(value) in loaded_ids for value in child.state_dict(keep_vars=True).values()]
            if is_loaded and not any(is_loaded):
                delattr(module, name)
            elif not all(is_loaded):
                prune_module(child)

    prune_module(agent)
