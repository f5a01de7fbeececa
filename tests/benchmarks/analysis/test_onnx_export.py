"""ONNX export, checked with onnxruntime on inputs and batch sizes that the export has not seen."""

import json
import sys
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from benchmarks import export
from benchmarks.analysis.onnx_export import export_policy
from benchmarks.config.agents import build_agent, import_agent_class
from benchmarks.config.lightning_cli import validate_configs
from benchmarks.policy import load_policy
from datamodules.runtime.errors import UserError
from modules import StateSAC
from tests.helpers.stored_policies import get_stored_run, make_policy
from tests.helpers.suites import load_suite_arguments


def assert_file_matches_agent(path, agent):
    session, rng = onnxruntime.InferenceSession(path), np.random.default_rng(0)
    for batch_size in 1, 7 if agent.spec.pixels else 2500:
        shape = (batch_size, *agent.spec.observation_shape)
        observations = (
            rng.integers(256, size=shape, dtype=np.uint8)
            if agent.spec.pixels
            else rng.random(shape, np.float32)
        )
        [actions] = session.run(["actions"], {"observations": observations})
        expected = agent(torch.from_numpy(observations)).numpy()
        assert actions.dtype == (np.int64 if agent.spec.discrete else np.float32)
        np.testing.assert_allclose(actions, expected, atol=1e-5, strict=True)
    assert [value.shape[0] for value in (*session.get_inputs(), *session.get_outputs())] == ["batch"] * 2
    return session.get_modelmeta().custom_metadata_map


def has_batch_loop(path):
    return "Scan" in {node.op_type for node in onnx.load(path).graph.node}


@pytest.mark.parametrize(
    ("run", "input_type", "action_range"),
    [
        ("bmpo/hopper", "float32 [batch, 11]", "[-1, 1]"),
        ("playvirtual/breakout", "uint8 [batch, 4, 84, 84]", "0 to 3"),
        pytest.param(
            "playvirtual/cartpole-swingup", "uint8 [batch, 9, 20, 20]", "[-1, 1]", marks=pytest.mark.slow
        ),
        pytest.param("slbo/pendulum", "float32 [batch, 3]", "[-1, 1]", marks=pytest.mark.slow),
    ],
)
def test_format1_policy_exports_to_one_file(run, input_type, action_range, tmp_path, capsys):
    path = tmp_path / "policy.onnx"
    assert export.main([get_stored_run(run), f"--onnx={path}"]) == 0
    assert "100 real observations" in capsys.readouterr().out and list(tmp_path.iterdir()) == [path]
    policy = load_policy(get_stored_run(run))
    metadata = assert_file_matches_agent(path, policy.agent)
    assert input_type in metadata["observations"] and action_range in metadata["actions"]
    assert f"{metadata['method']}/{metadata['task']}" == run
    assert json.loads(metadata["env"]).items() >= policy.settings.get("env", {}).items()
    assert not has_batch_loop(path) and b".py" not in path.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["pong", "finger-spin", "hopper"])
def test_every_memoryless_preset_exports_with_a_native_batch_axis(task, tmp_path):
    suite = load_suite_arguments("--config=configs/smoke.yaml", "--methods=all", f"--tasks={task}")
    for config in suite.run_configs:
        [run] = validate_configs([config], workers=None)
        agent_class = import_agent_class(run.settings["agent"])
        if not (agent_class.acts_with_termination_rule or agent_class.is_recurrent):
            env_options = run.settings.get("env", {}) | ({"shadows": False} if task == "finger-spin" else {})
            policy = make_policy(
                partial(build_agent, agent_class, run.settings["model"]), task, **env_options
            )
            export_policy(policy, tmp_path / "policy.onnx")
            assert_file_matches_agent(tmp_path / "policy.onnx", policy.agent)
            assert not has_batch_loop(tmp_path / "policy.onnx"), run.settings["method"]


def make_custom_policy(select_actions):
    """Return a Pendulum policy whose ``act`` is ``select_actions(observations, policy_states)``."""

    class CustomAgent(StateSAC):
        def act(self, observations, rng, explore, policy_states=()):
            return select_actions(observations, policy_states)

    return make_policy(partial(CustomAgent, hidden_dim=8), "pendulum")


def test_agent_that_loops_over_the_batch_still_gets_a_dynamic_batch_size(tmp_path):
    policy = make_custom_policy(lambda x, _: torch.stack([x[index, 1:2].tanh() for index in range(len(x))]))
    export_policy(policy, tmp_path / "policy.onnx")
    assert_file_matches_agent(tmp_path / "policy.onnx", policy.agent)
    assert has_batch_loop(tmp_path / "policy.onnx")


@pytest.mark.slow
def test_float64_policy_exports_as_float32_and_is_not_modified(tmp_path):
    policy = make_policy(lambda spec: StateSAC(spec, hidden_dim=8).double(), "pendulum")
    export_policy(policy, tmp_path / "policy.onnx")
    assert_file_matches_agent(tmp_path / "policy.onnx", policy.agent)
    assert next(policy.agent.parameters()).dtype == torch.float64


def repeat_first_action(observations, policy_states):
    if policy_states[0].is_episode_start:
        return observations[:, :1]
    return torch.tensor(policy_states[0].previous_action)[None]


def remember_observations(observations, policy_states):
    for observation, state in zip(observations, policy_states, strict=True):
        state["last"] = observation
    return observations[:, :1]


@pytest.mark.parametrize(
    ("select_actions", "message"),
    [
        (remember_observations, "keeps a state between steps"),
        (repeat_first_action, "keeps a state between steps"),
        (lambda x, _: torch.rand_like(x[:, :1]), "samples its actions"),
        (lambda x, _: x[:, :1] if x[0, 0] > -2 else x[:, 1:2], "Cannot convert CustomAgent.forward to ONNX"),
        (lambda x, _: x[:, :1] + 0.01 * torch.compiler.is_exporting(), "on 100 of 100 observations"),
    ],
)
def test_policy_that_the_file_would_misrepresent_is_refused(select_actions, message, tmp_path):
    path = tmp_path / "policy.onnx"
    path.write_text("previous")
    with pytest.raises(UserError, match=message):
        export_policy(make_custom_policy(select_actions), path)
    assert path.read_text() == "previous" and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        ("pets/pendulum", "--onnx policy.onnx", "PETS plans each action"),
        ("bmpo/hopper", "--onnx policy.pt", "must end in .onnx"),
        ("bmpo/hopper", "", "--onnx FILE, --minari ID"),
        ("bmpo/hopper", "--onnx policy.onnx --episodes 3", "only to --minari"),
        ("bmpo/hopper", "--minari a-v0 --episodes 0", "at least 1"),
    ],
)
def test_invalid_request_writes_nothing(run, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        export.main([get_stored_run(run), *options.split()])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("extra", "module"), [("onnx", "onnxscript"), ("minari", "h5py")])
def test_missing_extra_names_the_pip_command(extra, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(UserError, match=rf"requires {module}: pip install 'roundtrip-rl\[{extra}\]'"):
        export.main(["run", f"--{extra}=name"])
