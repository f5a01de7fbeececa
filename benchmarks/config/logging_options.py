"""The ``logging`` group of a run's settings."""

from dataclasses import dataclass
from typing import Literal

from datamodules.runtime.errors import validate_range


@dataclass
class Logging:
    """The logging interval and the W&B options.

    Args:
        every: The number of environment steps between rows of metrics.csv.
        wandb: The W&B mode. ``true`` is online if logged in and offline otherwise. ``false`` disables W&B.
        project: The name of the W&B project.
        entity: The W&B user or team that owns the project.
        tags: The tags of the W&B run.
        video: Whether to write an episode of the final policy to video.mp4, and to W&B.
    """

    every: int = 1000
    wandb: bool | Literal["online", "offline"] = True
    project: str = "roundtrip"
    entity: str | None = None
    tags: list[str] | None = None
    video: bool = False

    def __post_init__(self) -> None:
        validate_range(1, every=self.every)
