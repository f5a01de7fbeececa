"""The private APIs of other libraries that ``datamodules`` depends on."""

import gymnasium as gym
from torch.utils._pytree import tree_map

from datamodules.replay.batches import SequenceBatch


def test_tree_map_zips_dicts_and_named_tuples():
    tree = {"batch": SequenceBatch(1, 2, 3), "noise": [4]}
    actual = tree_map(lambda left, right: left + right, tree, tree)
    assert actual == {"batch": (2, 4, 6), "noise": [8]}
    assert isinstance(actual["batch"], SequenceBatch)


def test_time_limit_wrapper_has_max_episode_steps():
    with gym.make("Pendulum-v1", max_episode_steps=7) as env:
        assert env.get_wrapper_attr("_max_episode_steps") == 7
