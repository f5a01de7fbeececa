"""Helpers of the parity tests.

atari.json and dmc.json hold values that microsoft/Playvirtual (54200a5) computed in float64, and recipes
for every input. Set PARITY_DIR to check against other files of the same format.
"""

import json
import os
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from modules.acceleration.executor import Executor
from modules.acceleration.kernels import KernelSettings


def load_reference(name):
    return json.loads((Path(os.environ.get("PARITY_DIR") or Path(__file__).parent) / name).read_text())


def make_random_state(salt, name):
    return np.random.RandomState(zlib.crc32(f"{salt}/{name}".encode()))


class Weight(NamedTuple):
    """One of our parameters, and a function that views it in the authors' layout."""

    parameter: torch.nn.Parameter
    view: object = lambda tensor: tensor

    @property
    def value(self):
        return self.view(self.parameter.detach())


def map_layer_weights(name, module, feature_map=None, weight="weight", bias="bias"):
    """Map the authors' names to ``module``'s weights. They flatten a ``feature_map`` channels first."""
    layer_weights = {f"{name}{weight}": Weight(module.weight), f"{name}{bias}": Weight(module.bias)}
    if feature_map:
        view = lambda tensor: tensor.unflatten(1, feature_map).permute(0, 3, 1, 2)  # noqa: E731
        layer_weights[f"{name}{weight}"] = Weight(module.weight, view)
    return layer_weights


def filter_by_prefix(module, names):
    return [name for name in names if name == module or name.startswith(f"{module}.")]


def compute_norm(tensors):
    return float(sum(tensor.square().sum() for tensor in tensors)) ** 0.5


def measure_weight_change(module, weights, before, probe):
    """Return the norm of the weight change of ``module``, and its dot product with the probes."""
    deltas = {
        name: weights[name].value.reshape(before[name].shape) - before[name]
        for name in filter_by_prefix(module, weights)
    }
    assert deltas, module
    return compute_norm(deltas.values()), float(
        sum((delta * probe(name)).sum() for name, delta in deltas.items())
    )


def record_gradients(agent):
    """Return the unclipped and the clipped gradients of the latest step, by optimizer and parameter."""
    pending, raw, clipped = {}, {}, {}
    for parameter in agent.parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda p: pending.update({p: p.grad.clone()}))
    for name, optimizer in agent.optimizers_by_name.items():

        def record_step(*_, name=name):
            raw[name], clipped[name] = dict(pending), {p: p.grad.clone() for p in pending}
            pending.clear()

        optimizer.register_step_pre_hook(record_step)
    return raw, clipped


def compute_gradient_norm(module, weights, gradients):
    layer_weights = [weights[name] for name in filter_by_prefix(module, weights)]
    assert layer_weights, module
    return compute_norm(weight.view(gradients[weight.parameter]) for weight in layer_weights)


def make_unchecked_executor(gpu_kernels):
    """Return an executor that uses the kernels without a fallback, so that parity is shown for them."""
    executor = Executor(KernelSettings(gpu_kernels=gpu_kernels))
    executor._verify_kernels = lambda call: None
    return executor
