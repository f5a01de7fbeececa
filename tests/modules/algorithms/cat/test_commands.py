"""CAT and GAIL through the commands."""

import shutil

import pytest
import torch

from benchmarks import export, train
from benchmarks.config.presets import apply_presets, apply_smoke_sizes
from benchmarks.policy import load_policy
from benchmarks.profiling.measurement import WorkloadRunner
from benchmarks.profiling.operation_counts import count_host_operations
from benchmarks.runs.directory import RunDirectory
from datamodules.runtime.errors import UserError
from modules import CAT
from tests.helpers.processes import read_result
from tests.helpers.stored_policies import get_stored_run

pytestmark = pytest.mark.usefixtures("dataset_path")


def train_smoke(method, output_directory, *options):
    arguments = ["--config=configs/smoke.yaml", f"--method={method}", "--task=hopper", "--threads=1"]
    assert train.main([*arguments, f"--out={output_directory}", *options]) == 0
    return output_directory / method / "hopper/seed1"


def test_smoke_run_trains_both_stages_and_saves_loadable_files(tmp_path):
    run_directory = train_smoke("cat", tmp_path)
    columns = (run_directory / "metrics.csv").read_text().splitlines()[0].split(",")
    assert {"corrector/kl", "kl", "success/distorted", "success/corrected", "replayed_steps"} <= set(columns)
    assert "CorrectionDataModule" not in torch.load(run_directory / "model.ckpt")
    agent = CAT.load_from_checkpoint(run_directory / "model.ckpt")
    (run_directory / "model.ckpt").unlink()
    states = torch.randn(5, 11)
    assert agent.imitator.normalizer.row_count > 0
    torch.testing.assert_close(load_policy(run_directory).agent(states), agent(states), rtol=0, atol=0)


@pytest.mark.slow
def test_smoke_run_counts_the_action_repeat(tmp_path):
    assert train.main(["--config=configs/smoke.yaml", "--method=cat", f"--out={tmp_path}"]) == 0
    result = read_result(tmp_path / "cat/cartpole-swingup/seed1")
    # Of the 10 rollouts, with 6 agent steps of 2 environment steps each, 3 are generations.
    assert (result["env_steps"], result["updates"]) == (120, 7)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], r"set --data\.demonstrations NAME-v0\. Create it .* roundtrip export RUN --minari"),
        (["--data.demonstrations=random", "--steps=100000"], r"reduce model\.correction_iterations"),
    ],
)
def test_run_that_cannot_succeed_is_rejected_before_it_starts(options, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train.main(["--method=cat", "--task=inverted-pendulum", f"--out={tmp_path / 'runs'}", *options])
    assert not (tmp_path / "runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["cat", "gail"])
def test_exported_dataset_is_part_of_the_identity_of_a_run(method, tmp_path):
    export_arguments = [get_stored_run("bmpo/hopper"), "--minari=expert-v0", "--episodes=2"]
    assert export.main(export_arguments) == 0
    options = ["--data.demonstrations=expert-v0", "--checkpoint.keep=true"]
    run_directory = train_smoke(method, tmp_path, *options)
    assert len(RunDirectory(run_directory).read_config()["data"]["demonstrations_sha256"]) == 64
    train_smoke(method, tmp_path, *options, "--steps=140")
    assert read_result(run_directory)["resumed_from"] == [120]

    shutil.rmtree(tmp_path / "datasets/expert-v0")
    assert export.main([*export_arguments, "--seed=7"]) == 0
    with pytest.raises(UserError, match=r"different settings \(data\.demonstrations_sha256"):
        train_smoke(method, tmp_path, *options, "--steps=160")
    with pytest.raises(UserError, match=r"differ from data\.demonstrations_sha256"):
        train.main([f"--config={run_directory / 'config.yaml'}", "--steps=160"])


@pytest.mark.slow
def test_update_can_be_timed_without_a_dataset():
    config = apply_presets({"method": "cat", "task": "hopper", "model.compile": False})
    runner = WorkloadRunner(
        config | {"model": apply_smoke_sizes(config)["model"] | {"rollout_steps": 32}}, ""
    )
    runner.run_updates(2)
    assert runner.agent.updates == 2 and runner.agent.optimizers_by_name["imitator.discriminator"].state
    config["model"]["cuda_graph"] = True
    assert count_host_operations(config)["host_syncs_per_step"] <= 2
