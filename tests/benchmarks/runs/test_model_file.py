"""A loaded agent has trained weights in every network that it has."""

import shutil
import sys
from operator import attrgetter

import pytest
import torch

from benchmarks.policy import load_policy
from benchmarks.runs.provenance import compute_weights_sha256
from tests.helpers.paths import FORMAT1_FIXTURES
from tests.helpers.processes import read_result
from tests.helpers.small_runs import PIXEL_RUN, RUN_PARAMETERS, STATE_RUN, get_tensors, read_model_weights

UNTRAINED_PARTS = {
    "playvirtual/cartpole-swingup/seed1": ["critic", "representation.forward_model"],
    "playvirtual/breakout/seed1": ["representation.backward_model", "representation.target_encoder"],
    "bmpo/hopper/seed1": ["ensembles", "critic", "backward_policy"],
    "slbo/pendulum/seed1": ["value", "model.outcomes"],
}


@pytest.mark.parametrize("run", UNTRAINED_PARTS)
def test_untrained_parts_of_a_lone_policy_are_absent(run, tmp_path):
    run_directory = FORMAT1_FIXTURES / "finished" / run
    policy = load_policy(shutil.copy(run_directory / "policy.pt", tmp_path))
    whole_policy = load_policy(run_directory)
    assert whole_policy.has_all_networks and not policy.has_all_networks
    stored_weights = get_tensors(torch.load(run_directory / "checkpoint.ckpt")["state_dict"])
    torch.testing.assert_close(get_tensors(whole_policy.agent.state_dict()), stored_weights, rtol=0, atol=0)
    for name, parameter in policy.agent.named_parameters():
        assert parameter.isnan() if name == "log_alpha" else torch.equal(parameter, stored_weights[name])
    for name in UNTRAINED_PARTS[run]:
        attrgetter(name)(whole_policy.agent)
        with pytest.raises(AttributeError):
            attrgetter(name)(policy.agent)
    spec = policy.agent.spec
    observations = (torch.rand(2, *spec.observation_shape) * 9).to(
        torch.uint8 if spec.pixels else torch.float32
    )
    assert torch.equal(policy.agent(observations), whole_policy.agent(observations))


def test_checkpoint_from_another_step_is_not_mixed_in(tmp_path):
    shutil.copy(FORMAT1_FIXTURES / "finished/bmpo/hopper/seed1/policy.pt", tmp_path)
    shutil.copy(FORMAT1_FIXTURES / "stopped/bmpo/hopper/seed1/checkpoint.ckpt", tmp_path)
    assert not hasattr(load_policy(tmp_path).agent, "ensembles")


@pytest.mark.parametrize("run", RUN_PARAMETERS)
def test_finished_and_extended_runs_keep_the_whole_agent(run, tmp_path):
    run_directory = run.train_agent(tmp_path, "--checkpoint.keep=true")
    stale_model = (run_directory / "model.ckpt").read_bytes()
    run.train_agent(tmp_path, f"--steps={run.steps + 2}", "--checkpoint.keep=false")
    policy, result = load_policy(run_directory), read_result(run_directory)
    assert policy.has_all_networks and not (run_directory / "checkpoint.ckpt").exists()
    for agent in policy.agent, type(policy.agent).load_from_checkpoint(run_directory / "model.ckpt"):
        assert (compute_weights_sha256(agent), agent.updates) == (result["weights_sha256"], result["updates"])

    for content in stale_model, b"damaged":
        (run_directory / "model.ckpt").write_bytes(content)
        partial_policy = load_policy(run_directory)
        assert not partial_policy.has_all_networks
        assert partial_policy.agent.state_dict().keys() < policy.agent.state_dict().keys()


@pytest.mark.slow
def test_loaded_agent_has_the_termination_rule_of_its_task(tmp_path):
    run_directory = STATE_RUN._replace(task="hopper").train_agent(tmp_path, "--model.mpc_horizon=0")
    policy = load_policy(run_directory)
    assert policy.agent.spec.termination_rule is policy.task.get_spec().termination_rule is not None


@pytest.mark.slow
@pytest.mark.parametrize("module_name", ["modules.objectives", "user_objective"])
def test_added_objective_is_imported_only_if_it_is_built_in_or_trusted(module_name, tmp_path, monkeypatch):
    (tmp_path / "user_objective.py").write_text(
        "from modules import objectives\nclass Contrastive(objectives.MapContrastive): ..."
    )
    monkeypatch.syspath_prepend(tmp_path)
    is_built_in = module_name == "modules.objectives"
    class_path = f"{module_name}.{'MapContrastive' if is_built_in else 'Contrastive'}"
    run_directory = PIXEL_RUN.train_agent(
        tmp_path, f"--model.objectives={{extra: {{class_path: {class_path}}}}}"
    )
    sys.modules.pop("user_objective", None)

    policy, stored_weights = load_policy(run_directory), read_model_weights(run_directory)
    assert policy.has_all_networks == ("extra" in policy.agent.objectives) == is_built_in
    assert "user_objective" not in sys.modules
    assert all(
        torch.equal(weight, stored_weights[name]) for name, weight in policy.agent.state_dict().items()
    )
    trusted_policy = load_policy(run_directory, trust=True)
    assert trusted_policy.has_all_networks
    torch.testing.assert_close(dict(trusted_policy.agent.state_dict()), stored_weights, rtol=0, atol=0)
