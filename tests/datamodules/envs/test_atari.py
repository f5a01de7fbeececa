"""The Atari protocol, compared with the emulator."""

from contextlib import closing

import numpy as np
import pytest
import torch
from ale_py import ALEInterface, roms

from benchmarks.config.presets import apply_presets, list_benchmark_tasks
from datamodules import AtariTask
from datamodules.envs.atari import ACTION_COUNTS
from datamodules.envs.env_pool import EnvPool
from datamodules.envs.evaluation import run_evaluation_episodes
from datamodules.runtime.errors import UserError
from datamodules.runtime.seeding import derive_seed


def test_action_counts_match_the_emulator():
    games = list_benchmark_tasks()["atari"]
    assert {game: AtariTask(game).make_env(training=True).action_space.n for game in games} == ACTION_COUNTS


def start_emulator(game):
    emulator = ALEInterface()
    emulator.setFloat("repeat_action_probability", 0.0)
    emulator.setInt("random_seed", 0)
    emulator.loadROM(roms.get_rom_path(game))
    emulator.reset_game()
    return emulator


class ScriptedPolicy:
    device = torch.device("cpu")

    def __init__(self, actions):
        self.actions = iter(actions)

    def act_for_evaluation(self, observations, rng, policy_states):
        return torch.tensor([next(self.actions)])


@pytest.mark.parametrize("game", ["ms_pacman", "seaquest"])
def test_episode_return_matches_an_unwrapped_emulator_over_a_full_game(game):
    task = AtariTask(game)
    actions = np.random.default_rng(0).integers(task.get_spec().actions, size=27_000)
    with closing(EnvPool(task, 1)) as env_pool:
        [episode] = run_evaluation_episodes(ScriptedPolicy(actions), env_pool, 1, 5, 0)

    emulator = start_emulator(game)
    ale_actions = emulator.getMinimalActionSet()
    for _ in range(1 + np.random.default_rng(derive_seed(5, "evaluation", 0, 0)).integers(1, 31)):
        emulator.act(ale_actions[0])
    rewards, lives, lost_life_count = [], emulator.lives(), 0
    for action in actions:
        rewards += [emulator.act(ale_actions[action]) for _ in range(4)]
        if emulator.game_over():
            break
        if 0 < emulator.lives() < lives:
            emulator.act(ale_actions[0])
            lives, lost_life_count = emulator.lives(), lost_life_count + 1
    assert lost_life_count >= 2 and max(rewards) > 1
    assert episode.episode_return == sum(rewards)


def test_simple_protocol_matches_an_unwrapped_emulator_across_lost_lives():
    task = AtariTask("breakout", **apply_presets({"method": "simple", "task": "breakout"})["env"])
    env, emulator = task.make_env(training=True), start_emulator("breakout")
    ale_actions = emulator.getMinimalActionSet()

    def downscale_screen(screen):
        return np.floor(screen.reshape(105, 2, 80, 2, 3).mean((1, 3)) + 0.5).transpose(2, 0, 1)

    observation, _ = env.reset(seed=3)
    for _ in range(4 * np.random.default_rng(3).integers(1, 9)):
        emulator.act(ale_actions[0])
    frames, lost_life_count = [downscale_screen(emulator.getScreenRGB())] * 4, 0
    for action in np.random.default_rng(0).integers(4, size=90):
        assert np.array_equal(observation, np.concatenate(frames[-4:])) and observation.flags.c_contiguous
        observation, _, terminated, _, info = env.step(action)
        screens = []
        for _ in range(4):
            emulator.act(ale_actions[action])
            screens.append(emulator.getScreenRGB())
        frames.append(downscale_screen(np.maximum(*screens[-2:])))
        lost_life_count += info["life_lost"]
        assert not (terminated or info["return_ends"])
    assert lost_life_count == 5 - emulator.lives() > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frame_height": 0}, "frame_height must be between 1 and 1024"),
        ({"max_noops": 0}, "max_noops must be at least 1"),
        ({"interpolation": "linear"}, "Did you mean 'bilinear'"),
    ],
)
def test_invalid_option_is_named(options, message):
    with pytest.raises(UserError, match=message):
        AtariTask("pong", **options)
