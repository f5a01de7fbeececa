"""Import paths stored by release c7819cd still resolve."""

import pkgutil
import shutil

import pytest
import torch

from benchmarks import train
from benchmarks.policy import load_policy
from benchmarks.runs.migrations import MOVED_IMPORT_PATHS, migrate_settings
from modules import BMPO
from tests.helpers.paths import FORMAT1_FIXTURES
from tests.helpers.processes import read_result

RUN_NAME = "bmpo/hopper/seed1"


@pytest.mark.parametrize("stored_path", MOVED_IMPORT_PATHS)
@pytest.mark.parametrize("separator", [".", ":"])
def test_moved_import_path_resolves_after_migration(stored_path, separator):
    stored_path = separator.join(stored_path.rsplit(".", 1))
    migrated = migrate_settings(
        {"agent": stored_path, "env": {"termination_rule": stored_path}, "variant": stored_path}
    )
    assert callable(pkgutil.resolve_name(migrated["agent"]))
    assert migrated["env"]["termination_rule"] == migrated["agent"]
    assert migrated["variant"] == stored_path  # a directory name, not an import path


@pytest.mark.parametrize(
    "name",
    [
        "contrastive.Contrastive",
        "contrastive.MapContrastive",
        "cycle.Cycle",
        "enc_dec_inv.EncDecInv",
        "prediction.BackwardPrediction",
        "prediction.Prediction",
        "reconstruction.Reconstruction",
    ],
)
def test_stored_objective_path_resolves_after_migration(name):
    migrated = migrate_settings({"model": {"objectives": [{"class_path": f"modules.objectives.{name}"}]}})
    assert isinstance(pkgutil.resolve_name(migrated["model"]["objectives"][0]["class_path"]), type)


def test_run_with_a_moved_agent_path_resumes(tmp_path):
    run_directory = shutil.copytree(FORMAT1_FIXTURES / "stopped" / RUN_NAME, tmp_path / RUN_NAME)
    config_path = run_directory / "config.yaml"
    config_path.write_text(config_path.read_text().replace("modules.BMPO", "modules.bmpo.BMPO"))
    assert train.main([f"--config={config_path}"]) == 0
    assert read_result(run_directory)["resumed_from"]


def test_policy_with_a_moved_agent_path_loads(tmp_path):
    policy_data = torch.load(FORMAT1_FIXTURES / "finished" / RUN_NAME / "policy.pt", weights_only=True)
    policy_data["settings"]["agent"] = "modules.bmpo.BMPO"
    torch.save(policy_data, tmp_path / "policy.pt")
    assert type(load_policy(tmp_path).agent) is BMPO
