"""Atari games on the Arcade Learning Environment. The defaults are the protocol of SPR and PlayVirtual."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal

import cv2
import gymnasium as gym
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode, roms

from datamodules.envs.spec import EnvSpec
from datamodules.envs.task import Task
from datamodules.runtime.errors import make_unknown_name_error, validate_range

FRAME_SKIP = 4
FRAME_STACK = 4
MAX_IMAGE_SIZE = 1024
INTERPOLATIONS = {"bilinear": cv2.INTER_LINEAR, "area": cv2.INTER_AREA}

TWO_PLAYER_ROMS = {"combat", "joust", "maze_craze", "warlords"}
"""Loading one of these in single-player mode aborts the process."""

ACTION_COUNTS = {
    game: action_count
    for action_count, games in {
        3: "freeway",
        4: "breakout",
        6: "demon_attack pong qbert up_n_down",
        7: "assault",
        8: "gopher",
        9: "asterix crazy_climber ms_pacman",
        10: "amidar",
        14: "kung_fu_master",
        18: "alien bank_heist battle_zone boxing chopper_command frostbite hero jamesbond kangaroo krull "
        "private_eye road_runner seaquest",
    }.items()
    for game in games.split()
}
"""The action count of each benchmark game. Loading the ROMs would add seconds to suite validation."""


@dataclass(frozen=True)
class AtariTask(Task):
    """An Atari game. One environment step is one agent step, of four frames.

    Args:
        name: The ROM name, such as ``kung_fu_master``.
        max_steps: An episode is truncated once its length exceeds this number of steps.
        frame_height: The height to which the screen is resized. Most games have 210 rows.
        frame_width: The width to which the screen is resized, from 160 columns.
        interpolation: The method of resizing. ``area`` averages the pixels that a new pixel covers.
        grayscale: Whether a frame has one channel instead of three.
        zero_padding: Whether the first frame stack is padded with zeros instead of copies of its frame.
        max_noops: A game starts with a uniform number of no-ops, from 1 to this.
        noop_frames: The number of emulator frames in each of those no-ops.
        terminal_on_life_loss: Whether a lost life is followed by one no-op frame and, in training, ends the
            return and restarts the frame stack. Otherwise it is ignored.
    """

    max_steps: int = 27_000
    frame_height: int = 84
    frame_width: int = 84
    interpolation: Literal["bilinear", "area"] = "bilinear"
    grayscale: bool = True
    zero_padding: bool = True
    max_noops: int = 30
    noop_frames: int = 1
    terminal_on_life_loss: bool = True
    family: ClassVar[str] = "atari"

    def __post_init__(self) -> None:
        validate_range(1, max_steps=self.max_steps, max_noops=self.max_noops, noop_frames=self.noop_frames)
        validate_range(1, MAX_IMAGE_SIZE, frame_height=self.frame_height, frame_width=self.frame_width)
        if self.interpolation not in INTERPOLATIONS:
            raise make_unknown_name_error("interpolation", self.interpolation, INTERPOLATIONS)
        if self.name not in self.list_names():
            raise make_unknown_name_error("task", self.name, self.list_names())

    @property
    def parallel_evaluation(self) -> bool:
        return True

    @staticmethod
    def list_names() -> list[str]:
        return [game for game in roms.get_all_rom_ids() if game not in TWO_PLAYER_ROMS]

    def make_env(self, training: bool) -> gym.Env:
        return AtariEnv(self, training)

    def get_spec(self) -> EnvSpec:
        frame_channels = 1 if self.grayscale else 3
        return EnvSpec(
            observation_shape=(FRAME_STACK * frame_channels, self.frame_height, self.frame_width),
            actions=ACTION_COUNTS.get(self.name) or len(_get_minimal_actions(self.name)),
            discrete=True,
            frame_stack=FRAME_STACK,
            zero_padding=self.zero_padding,
            time_limit=self.max_steps + 1,
        )


class AtariEnv(gym.Env):
    """An Atari environment whose episode is a full game, and whose reward is the unclipped game score.

    In the info of ``step``, ``learning_reward`` is the sign of the reward. ``return_ends`` is also true at
    the time limit and, if ``training`` and ``task.terminal_on_life_loss``, at each life loss.
    """

    def __init__(self, task: AtariTask, training: bool) -> None:
        self.task = task
        self.training = training
        self.metadata = {"render_fps": 60 / FRAME_SKIP}
        self.emulator = _make_emulator()
        self.actions = _get_minimal_actions(task.name)
        self.action_space = gym.spaces.Discrete(len(self.actions))
        self.observation_space = gym.spaces.Box(0, 255, task.get_spec().observation_shape, np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        """Start a game. ``options={"noops": n}`` overrides the random number of initial no-ops."""
        super().reset(seed=seed)
        # In some ROMs, reset_game keeps state from earlier games, which would make a resume inexact.
        self.emulator.loadROM(_get_rom_path(self.task.name))
        noop_count, max_noops = (options or {}).get("noops"), self.task.max_noops
        while not self._reset_with_noops(noop_count or int(self.np_random.integers(1, max_noops + 1))):
            pass
        self.step_count = 0
        return self._push_frame(self._get_screen(), reset_frame_stack=True), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        ale_action = self.actions[action]
        reward = sum(self.emulator.act(ale_action) for _ in range(FRAME_SKIP - 1))
        penultimate_screen = self._get_screen()
        reward += self.emulator.act(ale_action)

        life_lost = self._is_life_lost()
        if life_lost:
            self._reset_after_life_loss()
        reset_frame_stack = life_lost and self.training and self.task.terminal_on_life_loss
        screen = self._get_screen()
        observation = self._push_frame(
            screen if reset_frame_stack else np.maximum(penultimate_screen, screen), reset_frame_stack
        )

        self.step_count += 1
        terminated = self.emulator.game_over()
        truncated = self.step_count > self.task.max_steps and not terminated
        info = {
            "learning_reward": float(np.sign(reward)),
            "return_ends": terminated or truncated or reset_frame_stack,
            "life_lost": life_lost,
        }
        return observation, float(reward), terminated, truncated, info

    def render(self) -> Any:
        return self.emulator.getScreenRGB()

    def _reset_with_noops(self, noop_count: int) -> bool:
        """Reset the game and run ``noop_count`` no-ops. Return False if they lose a life."""
        self.emulator.reset_game()
        self._reset_after_life_loss()
        for _ in range(noop_count * self.task.noop_frames):
            self.emulator.act(Action.NOOP)
            if self._is_life_lost():
                return False
        return True

    def _is_life_lost(self) -> bool:
        return 0 < self.emulator.lives() < self.lives

    def _reset_after_life_loss(self) -> None:
        if self.task.terminal_on_life_loss:
            self.emulator.act(Action.NOOP)
        self.lives: int = self.emulator.lives()

    def _get_screen(self) -> np.ndarray:
        return self.emulator.getScreenGrayscale() if self.task.grayscale else self.emulator.getScreenRGB()

    def _push_frame(self, screen: np.ndarray, reset_frame_stack: bool) -> np.ndarray:
        task = self.task
        size, interpolation = (task.frame_width, task.frame_height), INTERPOLATIONS[task.interpolation]
        frame = np.atleast_3d(cv2.resize(screen, size, interpolation=interpolation)).transpose(2, 0, 1)
        if reset_frame_stack:
            previous_frames = [np.zeros_like(frame) if task.zero_padding else frame] * (FRAME_STACK - 1)
        else:
            previous_frames = [self.stacked_frames[len(frame) :]]
        self.stacked_frames: np.ndarray = np.ascontiguousarray(np.concatenate([*previous_frames, frame]))
        return self.stacked_frames


@cache
def _get_rom_path(game: str) -> Path:
    return Path(str(roms.get_rom_path(game)))


def _make_emulator() -> ALEInterface:
    # ALE prints a banner for each emulator. Its log level is process-wide, and has no getter to restore it.
    ALEInterface.setLoggerMode(LoggerMode.Error)
    emulator = ALEInterface()
    emulator.setFloat("repeat_action_probability", 0.0)
    emulator.setInt("random_seed", 0)
    return emulator


@cache
def _get_minimal_actions(game: str) -> list[Action]:
    emulator = _make_emulator()
    emulator.loadROM(_get_rom_path(game))
    return emulator.getMinimalActionSet()
