"""Environments and a callback that inject faults into a run."""

import os
import signal
import sys

import gymnasium as gym
import numpy as np
import torch
from lightning import Callback

from datamodules import get_datamodule

CUDA_ERROR = "CUDA error: out of memory\nCompile with `TORCH_USE_CUDA_DSA` to enable assertions.\n\n"


class FaultyEnv(gym.Env):
    """Five-step episodes. ``fault`` is called in the third step, and may return its reward."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, fault):
        self.fault = fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return np.zeros(2, np.float32), {}

    def step(self, action):
        self.step_count += 1
        reward = self.fault() if self.step_count == 3 else 1.0
        return np.zeros(2, np.float32), reward, False, self.step_count == 5, {}


class ShortImageEnv(FaultyEnv):
    """Five-step episodes that terminate, so that no time limit reveals their length."""

    observation_space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)

    def reset(self, **options):
        return np.zeros((32, 32, 3), np.uint8), super().reset(**options)[1]

    def step(self, action):
        _, reward, _, is_last_step, info = super().step(action)
        return np.zeros((32, 32, 3), np.uint8), reward, is_last_step, False, info


gym.register("ShortImage-v0", ShortImageEnv, kwargs={"fault": float})


def raise_cuda_error():
    raise RuntimeError(CUDA_ERROR)


for name, fault in {
    "SystemExit": lambda: sys.exit(0),
    "ImmediateExit": lambda: os._exit(0),
    "CudaError": raise_cuda_error,
    "HugeAllocation": lambda: torch.empty(2**60, dtype=torch.uint8),
}.items():
    gym.register(f"{name}-v0", FaultyEnv, kwargs={"fault": fault})


class SignalInjector(Callback):
    """Raises a signal in a hook of the training process, as set by ``FAULT=hook:env_steps:signal_name``.

    The variable is not a setting, so the same run can be resumed without the fault.
    """

    def raise_signal_if_due(self, hook, trainer):
        prefix, _, signal_name = os.environ.get("FAULT", "").rpartition(":")
        if prefix == f"{hook}:{get_datamodule(trainer).env_steps}":
            signal.raise_signal(signal.Signals[signal_name])

    def on_fit_start(self, trainer, *_):
        self.raise_signal_if_due("on_fit_start", trainer)

    def on_train_batch_start(self, trainer, *_):
        self.raise_signal_if_due("on_train_batch_start", trainer)


SLOW_CALLBACK = "--trainer.callbacks=[{class_path: tests.helpers.toys.SleepCallback}]"
SIGNAL_INJECTOR = "--trainer.callbacks=[{class_path: tests.helpers.faults.SignalInjector}]"
