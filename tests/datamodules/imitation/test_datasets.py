"""Loading demonstrations from Minari datasets."""

import json
import sys

import h5py
import numpy as np
import pytest

from datamodules import MuJoCoTask
from datamodules.imitation import CorrectionDataModule, ImitationDataModule
from datamodules.runtime.errors import UserError
from tests.helpers.imitation import DATASET_ID, UnstableTask, write_dataset

pytestmark = pytest.mark.usefixtures("dataset_path")


def load_data(dataset_id=DATASET_ID, **options):
    return ImitationDataModule(UnstableTask(), 16, demonstrations=dataset_id, **options)


def edit_metadata(dataset_path, **entries):
    path = dataset_path / "metadata.json"
    metadata = json.loads(path.read_text()) | entries
    path.write_text(json.dumps({key: value for key, value in metadata.items() if value is not None}))


@pytest.mark.parametrize("action_bounds", [(-1, 1), (-3, 3), (0, 10)])
def test_actions_are_rescaled_from_the_action_space_of_the_dataset(action_bounds):
    write_dataset("native-v0", action_bounds=action_bounds)
    pairs = load_data("native-v0").get_expert_pairs()
    assert pairs.shape == (90, 2) and np.abs(pairs[:, 1]).max() > 0.05
    np.testing.assert_allclose(pairs[:, 1], -2 * pairs[:, 0], atol=1e-6)


def test_hash_depends_only_on_the_selected_episodes():
    write_dataset("other-v0", seeds=(0, 1, 5))
    assert load_data("other-v0").sha256 != load_data().sha256
    assert load_data("other-v0", demonstration_count=2).sha256 == load_data(demonstration_count=2).sha256
    with pytest.raises(UserError, match=r"differ from data\.demonstrations_sha256"):
        load_data("other-v0", demonstrations_sha256=load_data().sha256)


def test_entry_point_of_a_dataset_is_not_imported(dataset_path, tmp_path, monkeypatch):
    (tmp_path / "dataset_module.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    env_spec = {"id": "Named-v0", "entry_point": "dataset_module:Env", "additional_wrappers": []}
    edit_metadata(dataset_path, env_spec=json.dumps(env_spec), observation_space=None)
    assert len(load_data().demonstrations) == 3
    edit_metadata(dataset_path, action_space=None)
    with pytest.raises(UserError, match="it has no 'action_space'"):
        load_data()
    assert "dataset_module" not in sys.modules


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("observations", np.zeros((31, 2)), r"has shape \(31, 2\), and the task requires \(31, 1\)"),
        ("actions", np.zeros((31, 1)), "has 31 steps"),
        ("actions", np.full((30, 1), np.nan), "non-finite"),
        ("actions", np.ones((30, 1)), "does not reproduce step 1 of episode 1"),
        ("rewards", np.array([b"a"] * 30), "not a numeric array"),
        ("rewards", h5py.ExternalLink("other.hdf5", "rewards"), "is a link"),
    ],
)
def test_invalid_episode_is_rejected(dataset_path, name, value, message):
    with h5py.File(dataset_path / "main_data.hdf5", "a") as file:
        del file["episode_1"][name]
        file["episode_1"][name] = value
    with pytest.raises(UserError, match=message):
        load_data()


@pytest.mark.parametrize("file_name", ["metadata.json", "main_data.hdf5"])
def test_corrupt_file_gives_one_line(dataset_path, file_name):
    (dataset_path / file_name).write_text("corrupt")
    with pytest.raises(UserError, match=rf"\ACannot use the dataset {DATASET_ID}: .*\Z"):
        load_data()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"demonstrations": "absent-v0"}, "roundtrip export RUN --minari absent-v0"),
        ({"demonstration_count": 4}, r"it has 3 episode\(s\), and 4 are required"),
        ({"task": UnstableTask(growth=1.0)}, "does not reproduce step 1 of episode 0"),
        ({"task": MuJoCoTask("hopper")}, r"not a Box of the task's shape, \(3,\)"),
        ({"steps": 20}, "try 32 for 20"),
        ({"warmup": 5}, r"data\.warmup must be 0"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(UserError, match=message):
        ImitationDataModule(**{"task": UnstableTask(), "steps": 16, "demonstrations": DATASET_ID} | options)


def test_only_correction_requires_seeds():
    write_dataset("unseeded-v0", has_seeds=False)
    assert len(load_data("unseeded-v0").demonstrations) == 3
    with pytest.raises(UserError, match="from its seed, which unseeded-v0 lacks"):
        CorrectionDataModule(UnstableTask(), 16, demonstrations="unseeded-v0")
