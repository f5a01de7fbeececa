"""Users' encoders, and a task with vector observations and discrete actions.

As a script, it trains the cases on two ranks and saves each rank's weights.
"""

import os
import sys
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from datamodules import EnvSpec, ReplayDataModule, ranks
from examples.encoder import PatchEncoder
from modules import PlayVirtualRainbow, PlayVirtualSAC, Rainbow, SharedRun
from modules.networks import Encoder
from tests.helpers.toys import SMALL_SIZES, CatchEnv, ToyTask, fit_agent


class StateCatchEnv(CatchEnv):
    """Observes the ball's row, and the columns of the ball and the paddle, instead of an image."""

    def get_observation(self):
        return np.array([self.row, self.ball, self.paddle], np.float32) / 2 - 1


@dataclass(frozen=True)
class StateCatchTask(ToyTask):
    def make_env(self, training):
        return StateCatchEnv()

    def get_spec(self):
        return EnvSpec((3,), actions=3, discrete=True)


class BatchNormEncoder(Encoder):
    """Has running statistics, and a 4×2 output on images of 18 or 20 pixels."""

    def build(self, channels, image_size):
        self.layers = nn.Sequential(nn.Conv2d(channels, 4, (6, 9), (4, 8)), nn.BatchNorm2d(4), nn.ReLU())

    def forward(self, images):
        return self.layers(images)


class FlatEncoder(Encoder):
    """Modifies its input, requires contiguous tensors, and has a frozen, a lazy and an unused layer."""

    def build(self, channels, image_size):
        self.frozen = nn.Conv2d(channels, 4, 4, 4).requires_grad_(False)
        self.linear, self.unused = nn.LazyLinear(12), nn.Linear(1, 1)

    def forward(self, images):
        images -= 0.5
        return self.linear(self.frozen(images).view(len(images), -1)).tanh()


def get_encoder_sizes(spec):
    """Return the toy tasks' sizes, without those of the built-in convolutions."""
    sizes = SMALL_SIZES[spec.discrete] | {"batch_size": 4, "compile": False}
    return {name: value for name, value in sizes.items() if name not in ("filters", "kernels", "strides")}


def make_encoder_agent(encoder_class, spec, **settings):
    """Build a small PlayVirtual with a new ``encoder_class``, or with the default encoder if it is None."""
    agent_class = PlayVirtualRainbow if spec.discrete else PlayVirtualSAC
    defaults = {"horizon": 2, "virtual_trajectories": 2, "encoder": encoder_class and encoder_class()}
    return agent_class(spec, **get_encoder_sizes(spec) | defaults | settings)


def train_shared_case(case, seed, **trainer_options):
    torch.manual_seed(seed)
    data = ReplayDataModule(StateCatchTask("catch") if case == "states" else ToyTask("reach"), 50, warmup=30)
    if case == "states":
        agent = Rainbow(data.spec, **get_encoder_sizes(data.spec))
    else:
        agent = make_encoder_agent(PatchEncoder, data.spec)
    fit_agent(agent, data, precision="64-true", **trainer_options)
    return dict(agent.named_parameters()) | {"updates": agent.updates}


SHARED_CASES = ("states", "encoder")

if __name__ == "__main__":
    for case in SHARED_CASES:
        rank = int(os.environ.get("LOCAL_RANK", 0))
        weights = train_shared_case(case, rank, devices=2, strategy=SharedRun())
        torch.save(weights, f"{sys.argv[1]}/{case}{ranks.get_rank()}.pt")
    torch.distributed.barrier()
