"""Small runs of a pixel method and a state method, trained in the test's process."""

import shlex
from typing import NamedTuple

import pytest
import torch

from benchmarks import train

SHARED_OPTIONS = shlex.split("--config configs/smoke.yaml --logging.wandb false --threads 1")


class SmallRun(NamedTuple):
    method: str
    task: str
    steps: int
    options: str

    def get_arguments(self, output_directory):
        names = [f"--method={self.method}", f"--task={self.task}", f"--steps={self.steps}"]
        return [*SHARED_OPTIONS, *names, *shlex.split(self.options), f"--out={output_directory}"]

    def get_directory(self, output_directory):
        return output_directory / self.method / self.task / "seed1"

    def train_agent(self, output_directory, *options):
        """Call the train command, expect exit code 0, and return the run directory."""
        assert train.main([*self.get_arguments(output_directory), *map(str, options)]) == 0
        return self.get_directory(output_directory)


PIXEL_RUN = SmallRun(
    "playvirtual",
    "breakout",
    28,
    "--data.warmup 20 --model.horizon 1 --model.return_steps 2 --model.batch_size 2 --env.max_steps 40",
)
STATE_RUN = SmallRun("bmpo", "pendulum", 28, "--data.warmup 20 --model.mpc_horizon 1")
SAC_SMALL_RUN = SmallRun("sac", "pendulum", 28, "--data.warmup 20")
RUN_PARAMETERS = [
    pytest.param(PIXEL_RUN, id="pixels", marks=pytest.mark.slow),
    pytest.param(STATE_RUN, id="states"),
]
SLOW_RUN_PARAMETERS = [
    pytest.param(PIXEL_RUN, id="pixels", marks=pytest.mark.slow),
    pytest.param(STATE_RUN, id="states", marks=pytest.mark.slow),
]


def get_tensors(state_dict):
    return {name: value for name, value in state_dict.items() if torch.is_tensor(value)}


def read_model_weights(run_directory):
    return get_tensors(torch.load(run_directory / "model.ckpt")["state_dict"])
