"""Minari datasets, read back with Minari and replayed in the environment."""

import json
import tracemalloc
from functools import partial
from pathlib import Path

import minari
import numpy as np
import pytest
import torch

from benchmarks import export
from benchmarks.analysis.minari_export import STATE_BATCH_SIZE, export_dataset
from benchmarks.policy import load_policy
from datamodules.runtime.errors import UserError
from modules import StateSAC
from tests.helpers.processes import snapshot_directory, start_command, wait_until
from tests.helpers.stored_policies import get_stored_run, make_policy


@pytest.fixture(autouse=True)
def dataset_root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", "datasets")
    return tmp_path / "datasets"


def make_counting_policy(ending):
    make_agent = partial(StateSAC, hidden_dim=8)
    return make_policy(make_agent, "CountingEpisode-v0", options={"ending": ending}, clip_rewards=True)


@pytest.mark.parametrize(
    "run",
    [
        "bmpo/hopper",
        "playvirtual/breakout",
        pytest.param("playvirtual/cartpole-swingup", marks=pytest.mark.slow),
    ],
)
def test_dataset_replays_exactly_in_its_recovered_environment(run):
    assert export.main([get_stored_run(run), "--minari=test/policy-v0", "--episodes=2"]) == 0
    dataset = minari.load_dataset("test/policy-v0")
    assert list(minari.list_local_datasets()) == ["test/policy-v0"] and len(dataset) == 2
    assert dataset.total_steps == sum(map(len, dataset))
    metadata = list(dataset.storage.get_episode_metadata(range(2)))
    assert metadata[0]["seed"] != metadata[1]["seed"]
    with dataset.recover_environment() as env:
        assert (dataset.observation_space, dataset.action_space) == (env.observation_space, env.action_space)
        for episode, episode_metadata in zip(dataset, metadata, strict=True):
            first_observation, _ = env.reset(seed=episode_metadata["seed"])
            observations, rewards, terminations, truncations, _ = zip(
                *map(env.step, episode.actions), strict=True
            )
            np.testing.assert_array_equal(
                episode.observations, [first_observation, *observations], strict=True
            )
            np.testing.assert_array_equal(episode.rewards, rewards)
            np.testing.assert_array_equal(
                [episode.terminations, episode.truncations], [terminations, truncations]
            )
            assert all(action in env.action_space for action in episode.actions)
            assert episode_metadata["rewards_sum"] == pytest.approx(sum(rewards))


def test_default_episodes_are_those_of_the_final_evaluation_and_seed_selects_others():
    run = get_stored_run("bmpo/hopper")
    export.main([run, "--minari=default-v0"])
    export.main([run, "--minari=other-v0", "--seed=2"])
    score, other_score = (
        np.mean([episode.rewards.sum() for episode in minari.load_dataset(name)])
        for name in ("default-v0", "other-v0")
    )
    expected = pytest.approx(json.loads(Path(run, "result.json").read_text())["score"], rel=1e-5)
    assert score == expected and other_score != expected


@pytest.mark.parametrize(
    ("ending", "rewards"),
    [("terminated", [10, 20, 30]), ("truncated", [10, 20, 30]), ("physics_error", [10, 20])],
)
def test_rewards_are_not_clipped_and_only_the_last_real_step_ends_the_episode(ending, rewards):
    export_dataset(make_counting_policy(ending), "counting-v0", 1, seed=0)
    [episode] = minari.load_dataset("counting-v0")
    assert episode.rewards.tolist() == rewards and len(episode.observations) == len(rewards) + 1
    end_flags, other_flags = episode.terminations, episode.truncations
    if ending != "terminated":
        end_flags, other_flags = other_flags, end_flags
    assert np.flatnonzero(end_flags).tolist() == [len(rewards) - 1] and not other_flags.any()


def test_last_batch_of_episodes_may_be_partial():
    episode_count = STATE_BATCH_SIZE + 3
    export_dataset(make_counting_policy("terminated"), "counting-v0", episode_count, seed=0)
    dataset = minari.load_dataset("counting-v0")
    assert len(dataset) == episode_count and dataset.total_steps == 3 * episode_count
    assert (
        len({entry["seed"] for entry in dataset.storage.get_episode_metadata(range(len(dataset)))})
        == episode_count
    )


def test_existing_dataset_is_not_overwritten(dataset_root):
    export_dataset(make_counting_policy("terminated"), "counting-v0", 1, seed=0)
    expected = snapshot_directory(dataset_root)
    with pytest.raises(UserError, match="exists already"):
        export_dataset(make_counting_policy("truncated"), "counting-v0", 2, seed=0)
    assert snapshot_directory(dataset_root) == expected


@pytest.mark.parametrize("dataset_id", ["name", "../name-v0", "/name-v0", "data/name-v0", "a/name-v0", ""])
def test_malformed_id_is_refused(dataset_id):
    with pytest.raises(UserError, match="The dataset id must be"):
        export_dataset(make_counting_policy("terminated"), dataset_id, 1, seed=0)


def test_interrupted_export_leaves_nothing(dataset_root):
    with pytest.raises(KeyboardInterrupt):
        export_dataset(make_counting_policy("interrupt"), "test/counting-v0", STATE_BATCH_SIZE + 1, seed=0)
    assert not list(dataset_root.iterdir())


@pytest.mark.slow
def test_terminated_command_leaves_nothing(dataset_root):
    process = start_command(
        "export", get_stored_run("bmpo/hopper"), "--minari=hopper-v0", "--episodes=100000"
    )
    wait_until(lambda: any(path.stat().st_size for path in dataset_root.rglob("*.hdf5")), process)
    process.terminate()
    process.communicate()
    assert process.returncode == 143 and not list(dataset_root.iterdir())


@pytest.mark.slow
def test_peak_memory_does_not_grow_with_the_episode_count():
    policy, peak_bytes = load_policy(get_stored_run("playvirtual/breakout")), []
    for episode_count in 1, 8:
        tracemalloc.start()
        export_dataset(policy, f"breakout-v{episode_count}", episode_count, seed=0)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] - peak_bytes[0] < 2 * minari.load_dataset("breakout-v1")[0].observations.nbytes


def test_custom_environment_requires_trust(tmp_path):
    saved = torch.load(f"{get_stored_run('slbo/pendulum')}/policy.pt")
    saved["settings"]["task"] = "gymnasium:Pendulum-v1"
    torch.save(saved, tmp_path / "policy.pt")
    for option in "--minari=pendulum-v0", "--onnx=policy.onnx":
        with pytest.raises(UserError, match="requires importing 'gymnasium'"):
            export.main(["policy.pt", option])
    assert export.main(["policy.pt", "--minari=pendulum-v0", "--episodes=1", "--trust"]) == 0
    assert minari.load_dataset("pendulum-v0").total_steps == 200
