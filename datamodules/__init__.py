"""Experience collection: environments, the replay buffer and the DataModule that yields agent steps."""

from datamodules.datamodule import ReplayDataModule, get_datamodule
from datamodules.envs import AtariTask, DMCTask, EnvSpec, GymTask, MuJoCoTask, Task
from datamodules.phases import TrainingPhase
from datamodules.step import StepContext

__all__ = [
    "AtariTask",
    "DMCTask",
    "EnvSpec",
    "GymTask",
    "MuJoCoTask",
    "ReplayDataModule",
    "StepContext",
    "Task",
    "TrainingPhase",
    "get_datamodule",
]
