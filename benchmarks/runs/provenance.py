"""The provenance of a run: source and library versions, the hash of its weights, and its resumes."""

import hashlib
import platform
import subprocess
from functools import cache
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule, Trainer
from torch import nn

from datamodules import get_datamodule

SOURCE_ROOT = Path(__file__).parents[2]
PACKAGES = ("benchmarks", "callbacks", "datamodules", "modules")
LIBRARIES = ("torch", "lightning", "numpy", "gymnasium", "ale_py", "dm_control", "mujoco")


@cache
def compute_source_sha256() -> str:
    source_paths = sorted(path for package in PACKAGES for path in (SOURCE_ROOT / package).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in source_paths)).hexdigest()


def get_versions() -> dict[str, str | None]:
    commit = None
    if (SOURCE_ROOT / ".git").exists():
        commit = subprocess.run(
            "git rev-parse HEAD", shell=True, cwd=SOURCE_ROOT, capture_output=True, text=True
        ).stdout
    versions = {
        "commit": commit and commit.strip(),
        "source_sha256": compute_source_sha256(),
        "python": platform.python_version(),
    }
    return versions | {name: version(name) for name in LIBRARIES if find_spec(name)}


def compute_weights_sha256(agent: nn.Module) -> str:
    digest = hashlib.sha256()
    for parameter in agent.parameters():
        digest.update(parameter.detach().cpu().numpy().tobytes())
    return digest.hexdigest()


class ResumeTracker(Callback):
    """Records the steps at which a run was resumed, and prints a note if the source code has changed.

    Args:
        identity: The run's identity config, by which ``ckpt_path`` recognizes a checkpoint of another run.
    """

    STATE_KEY = "Resumes"

    def __init__(self, identity: dict[str, Any] | None = None) -> None:
        self.identity = identity
        self.resume_steps: list[int] = []
        self.checkpoint_source_sha256: str | None = None

    @property
    def state_key(self) -> str:
        """The key of this callback's state in stored checkpoints."""
        return self.STATE_KEY

    def on_train_start(self, trainer: Trainer, agent: LightningModule) -> None:
        if self.checkpoint_source_sha256:
            self.resume_steps.append(get_datamodule(trainer).env_steps)
        if self.checkpoint_source_sha256 and self.checkpoint_source_sha256 != compute_source_sha256():
            print("note: the source code has changed since this run's checkpoint was saved.", flush=True)

    def state_dict(self) -> dict[str, Any]:
        return {
            "env_steps": self.resume_steps,
            "source_sha256": compute_source_sha256(),
            "identity": self.identity,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.resume_steps, self.checkpoint_source_sha256 = (
            state_dict["env_steps"],
            state_dict["source_sha256"],
        )
