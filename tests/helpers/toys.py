"""Toy tasks with known optimal returns, and sizes agents for them."""

import time
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from lightning import Callback, Trainer

from benchmarks.config.agents import build_agent, import_agent_class
from benchmarks.config.presets import apply_presets, list_methods, load_method_preset
from benchmarks.config.settings import merge_settings
from callbacks import AtomicIO, CycleWarmup
from datamodules import EnvSpec, StepContext, Task
from datamodules.replay.buffer import ReplayBuffer
from modules import BMPO, MBPO, PETS, SLBO, PlayVirtualRainbow, PlayVirtualSAC, StateSAC
from modules.core.pixel_agent import PixelAgent
from modules.world.ensemble import EnsembleSettings
from modules.world.planners import CEM


@dataclass(frozen=True)
class ToyTask(Task):
    """``name`` is a key of ``ENV_CLASSES``."""

    def make_env(self, training):
        return ENV_CLASSES[self.name]()

    def get_spec(self):
        if self.name in ("reach", "marked", "large"):
            size = 80 if self.name == "large" else 20
            return EnvSpec((1, size, size), actions=2, discrete=False, time_limit=ReachEnv.STEPS)
        if self.name == "catch":
            return EnvSpec((1, 20, 20), actions=3, discrete=True)
        return EnvSpec((2,), actions=2, discrete=False, time_limit=ReachEnv.STEPS)


class ReachEnv(gym.Env):
    """Move a blob from a random position to the image center. A good policy must use the observation."""

    STEPS, SPEED = 12, 0.3

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.uniform(-1, 1, 2), 0
        return self.get_observation(), {}

    def step(self, action):
        self.position = np.clip(self.position + self.SPEED * action, -1, 1)
        self.steps += 1
        return self.get_observation(), 1 - np.abs(self.position).max(), False, self.steps == self.STEPS, {}

    def get_observation(self):
        rows, columns = np.exp(-((np.linspace(-1.4, 1.4, 20) - self.position[:, None]) ** 2) / 0.2)
        return (255 * np.outer(rows, columns)).astype(np.uint8)[None]


class ReachWithLandmarkEnv(ReachEnv):
    """Adds a faint cross through the goal."""

    def get_observation(self):
        cross = np.zeros((1, 20, 20), np.uint8)
        cross[:, 9:11] = cross[:, :, 9:11] = 80
        return np.maximum(super().get_observation(), cross)


class LargeReachEnv(ReachEnv):
    """Upscales the image by a factor of 4."""

    def get_observation(self):
        return super().get_observation().repeat(4, 1).repeat(4, 2)


class StateReachEnv(ReachEnv):
    """Observes the position instead of an image."""

    def get_observation(self):
        return self.position.astype(np.float32)


class CliffEnv(StateReachEnv):
    """Terminates the episode at the boundary."""

    def step(self, action):
        state, reward, _, truncated, info = super().step(action)
        return state, reward, reward == 0, truncated, info


class CatchEnv(gym.Env):
    """Move a paddle under a falling ball: +1 for a catch, −1 for a miss. Every ball can be caught."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, (self.ball, self.paddle) = 0, self.np_random.integers(5, size=2)
        return self.get_observation(), {}

    def step(self, action):
        self.paddle = np.clip(self.paddle + action - 1, 0, 4)
        self.row += 1
        landed = self.row == 4
        return self.get_observation(), landed * (1.0 if self.paddle == self.ball else -1.0), landed, False, {}

    def get_observation(self):
        cells = np.zeros((5, 5), np.uint8)
        cells[self.row, self.ball] = cells[4, self.paddle] = 255
        return cells.repeat(4, 0).repeat(4, 1)[None]


ENV_CLASSES = {
    "reach": ReachEnv,
    "marked": ReachWithLandmarkEnv,
    "large": LargeReachEnv,
    "steer": StateReachEnv,
    "cliff": CliffEnv,
    "catch": CatchEnv,
}
SPECS = {"dmc": ToyTask("reach").get_spec(), "atari": ToyTask("catch").get_spec()}
PRESETS = [
    (family, method)
    for family in SPECS
    for method in list_methods(family)
    if issubclass(import_agent_class(load_method_preset(family, method)["agent"]), PixelAgent)
]

SMALL_SIZES = {
    False: {
        "crop_size": 18,
        "filters": 8,
        "strides": (2, 2),
        "hidden_dim": 64,
        "dynamics_dim": 32,
        "batch_size": 32,
        "window_batch_size": 8,
    },
    True: {
        "filters": (16, 16),
        "kernels": (4, 3),
        "strides": (4, 1),
        "hidden_dim": 32,
        "shift": 1,
        "return_steps": 3,
        "batch_size": 16,
    },
}


def make_small_playvirtual(spec, **settings):
    agent_class = PlayVirtualRainbow if spec.discrete else PlayVirtualSAC
    return agent_class(
        spec,
        **SMALL_SIZES[spec.discrete] | {"horizon": 2, "virtual_trajectories": 2, "compile": False} | settings,
    )


def make_small_pixel_agent(method, spec, **settings):
    """Build the preset of the pixel method ``method`` at the toy tasks' sizes."""
    task = "breakout" if spec.discrete else "cartpole-swingup"
    preset = apply_presets({"method": method, "task": task})
    sizes = SMALL_SIZES[spec.discrete] | {"compile": False}
    if not spec.discrete:
        uses_crop = preset.get("env", {}).get("image_size", 100) == 100
        sizes |= {"crop_size": 18 if uses_crop else 20}
    if "encoder" in preset.get("model", {}):  # IMPALA's, to which the convolutions' options do not apply
        sizes = {key: value for key, value in sizes.items() if key not in ("filters", "kernels", "strides")}
        sizes |= {"encoder.init_args": {"filters": [4, 4], "block_count": 1}, "horizon": 2}
    options = sizes | settings
    if "window_batch_size" in preset.get("model", {}):
        del options["window_batch_size"]
    return build_agent(
        import_agent_class(preset["agent"]), merge_settings(preset.get("model", {}), options), spec
    )


def make_small_state_agent(method, spec, passes=2, **settings):
    """Build a sizes agent of the state method ``method``, with at most ``passes`` epochs per model fit."""
    sac = {"batch_size": 64, "hidden_dim": 32, "learning_rate": 3e-3, "discount": 0.8}
    ensemble = EnsembleSettings(
        5, 5, hidden_dim=48, learning_rate=1e-2, batch_size=32, holdout=0, max_passes=passes
    )
    mbpo = sac | {
        "updates_per_step": 4,
        "epoch_length": 50,
        "refit_period": 50,
        "rollouts": 200,
        "ensemble": ensemble,
    }
    agent_class, sizes = {
        "sac": (StateSAC, sac),
        "mbpo": (MBPO, mbpo),
        "bmpo": (BMPO, mbpo | {"mpc_horizon": 2, "mpc_candidates": 20}),
        "pets": (
            PETS,
            {"refit_period": 50, "particles": 5, "planner": CEM(2, 30, 5, 3), "ensemble": ensemble},
        ),
        "slbo": (
            SLBO,
            {"stage_length": 50, "hidden_dim": 128, "policy_updates": 10, "samples": 240, "discount": 0.8},
        ),
    }[method]
    return agent_class(spec, **sizes | {"compile": False} | settings)


def fit_agent(agent, data, *callbacks, ckpt_path=None, warmup=True, **settings):
    defaults = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "enable_checkpointing": False,
        "accelerator": "cpu",
    }
    trainer = Trainer(
        max_epochs=1,
        callbacks=[*[CycleWarmup(500)] * warmup, *callbacks],
        plugins=[AtomicIO()],
        **defaults | settings,
    )
    trainer.fit(agent, datamodule=data, ckpt_path=ckpt_path)
    return trainer


def make_random_replay_buffer(spec, device="cpu", steps=80):
    replay_buffer, rng, actions = (
        ReplayBuffer(spec, steps + 1, device),
        np.random.default_rng(0),
        torch.Generator().manual_seed(0),
    )
    frames = rng.integers(256, size=(steps + 1, *spec.observation_shape), dtype=np.uint8)
    frames = frames if spec.pixels else (frames / 255).astype(np.float32)
    replay_buffer.start_episode(frames[0])
    for frame in frames[1:]:
        replay_buffer.add_transition(
            spec.sample_random_actions((), actions), rng.random(), frame, terminal=False, reset=False
        )
    return replay_buffer


def train_on_random_data(agent, steps):
    """Take ``steps`` agent steps without a Trainer while λ_cyc and β rise. Return each step's metrics."""
    replay_buffer, warmup = make_random_replay_buffer(agent.spec, agent.device), CycleWarmup(steps)
    agent.configure_optimizers()
    warmup.attach_agent(agent)
    return [
        warmup.set_step(step) or agent.learn(StepContext(step, 0, None, replay_buffer, seed=0))
        for step in range(steps)
    ]


def make_rgb_env_class(env_class, actions, observations):
    """Return a subclass of ``env_class`` with declared spaces and H×W×3 images, as users write them."""

    class RGBEnv(env_class):
        action_space, observation_space = actions, observations

        def get_observation(self):
            return super().get_observation()[0, :, :, None].repeat(3, axis=2)

    return RGBEnv


IMAGE_SPACE = gym.spaces.Box(0, 255, (20, 20, 3), np.uint8)
gym.register("Catch-v0", make_rgb_env_class(CatchEnv, gym.spaces.Discrete(3), IMAGE_SPACE))
gym.register(
    "toys/Reach-v0",
    make_rgb_env_class(ReachEnv, gym.spaces.Box(-2, 2, (2,)), IMAGE_SPACE),
    max_episode_steps=12,
)


class SleepCallback(Callback):
    """Slows a run down without using the CPU."""

    def on_train_batch_end(self, *_):
        time.sleep(0.25)
