"""An agent that breaks the contract is rejected before it trains, and the checks change nothing."""

import random
import threading
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

from benchmarks import run
from benchmarks.config.lightning_cli import validate_configs
from benchmarks.config.presets import apply_presets, apply_smoke_sizes, list_benchmark_tasks, list_methods
from benchmarks.console import run_command
from datamodules import EnvSpec, ReplayDataModule
from datamodules.runtime.errors import UserError
from examples.td3 import TD3
from modules import Agent, MinibatchAgent, Rainbow
from modules.core.contract import probe_agent, validate_agent, validate_agent_class
from tests.helpers.td3_runs import make_small_td3
from tests.helpers.toys import SMALL_SIZES, SPECS, ToyTask, fit_agent

SPEC = ToyTask("steer").get_spec()


def override_act(get_actions):
    """Return the attributes of a subclass whose actions are ``get_actions(self, observations)``."""
    return {"act": lambda self, observations, rng, explore, policy_states=(): get_actions(self, observations)}


def make_agent(attributes):
    return make_small_td3(SPEC, type("Custom", (TD3,), attributes))


VIOLATIONS = [
    ({"policy_module_names": None}, "policy_module_names must be a tuple .* Its submodules: actor, critics"),
    ({"policy_module_names": "actor"}, "policy_module_names must be a tuple .*, not 'actor'"),
    ({"policy_module_names": ("policy",)}, "lists 'policy', which is not a submodule"),
    ({"policy_module_names": ("actor.0.weight",)}, "lists 'actor.0.weight', which is not a submodule"),
    ({"policy_module_names": ("critics",)}, "act uses actor.0.weight, .* Add 'actor'"),
    ({"policy_module_names": ("actor.0", "actor.2")}, "act uses actor.4.weight"),
    (override_act(lambda self, states: self.target_actor(states)), "act uses target_actor.0.weight"),
    (override_act(lambda self, states: states @ self.critics[0][0].weight[:2, :2]), "act uses critics.0.0"),
    ({"act": lambda self, observations: observations}, r"act must take \(observations, rng, explore, pol"),
    (override_act(lambda self, states: self.actor(states).squeeze()), r"shape \(1, 2\) .* of shape \(2,\)"),
    (override_act(lambda self, states: self.actor(states).T), r"shape \(3, 2\) .* of shape \(2, 3\)"),
    (override_act(lambda self, states: self.actor(states).long()), "torch.float32 tensor .* not torch.int64"),
    (override_act(lambda self, states: self.actor(states).numpy()), "must return .* not ndarray"),
    ({"build_optimizers": lambda self: torch.optim.SGD(self.parameters())}, "dict of optimizers .* not SGD"),
    ({"build_optimizers": lambda self: {"actor": self.actor}}, "not a dict with Sequential under 'actor'"),
    ({"sample_and_update": MinibatchAgent.sample_and_update}, "must implement sample_and_update"),
]


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("attributes", "message"), VIOLATIONS)
def test_violation_is_named(attributes, message, device):
    with torch.device(device), pytest.raises(UserError, match=f"^Custom.*{message}"):
        validate_agent(make_agent(attributes))


class WithoutPolicyModules(MinibatchAgent):
    act, sample_and_update = TD3.act, TD3.sample_and_update
    make_sampler, build_optimizers = TD3.make_sampler, TD3.build_optimizers


class WithoutAct(Agent):
    make_sampler, build_optimizers = TD3.make_sampler, TD3.build_optimizers


class WithoutSpec(TD3):
    def __init__(self, batch_size: int = 8): ...


class WithRenamedSpec(TD3):
    def __init__(self, env_spec: EnvSpec, **kwargs): ...


class WithoutKwargs(TD3):
    def __init__(self, spec: EnvSpec): ...


class WithWrongPolicyModules(TD3):
    policy_module_names = ("target_actor",)


@pytest.mark.parametrize(
    ("agent_class", "message"),
    [
        (WithoutPolicyModules, ".policy_module_names must be a tuple"),
        (WithoutAct, " must implement act, learn."),
        (WithoutSpec, ".__init__ must take the argument spec"),
        (WithRenamedSpec, ".__init__ must take the argument spec"),
        (WithoutKwargs, ".__init__ must take **kwargs"),
        (WithWrongPolicyModules, ".act uses actor.0.weight"),
    ],
)
def test_suite_is_rejected_in_one_line_before_any_run_starts(agent_class, message, tmp_path, capsys):
    (tmp_path / "custom.yaml").write_text(f"agent: {__name__}.{agent_class.__name__}")
    with pytest.raises(SystemExit) as exit_info:
        run_command(
            run.main, [f"--methods={tmp_path}/custom.yaml", "--tasks=pendulum", f"--out={tmp_path}/out"]
        )
    [line] = capsys.readouterr().err.splitlines()
    assert agent_class.__name__ + message in line
    assert exit_info.value.code == 2 and not (tmp_path / "out").exists()


def test_plain_trainer_rejects_the_agent_before_its_first_step():
    data = ReplayDataModule(ToyTask("steer"), 50, warmup=10)
    with pytest.raises(UserError, match=r"act uses actor\.0\.weight"):
        fit_agent(make_small_td3(SPEC, WithWrongPolicyModules), data)
    assert data.env_steps == 0


def test_discrete_actions_must_be_integers():
    agent_class = type("Custom", (Rainbow,), override_act(lambda self, frames: torch.zeros(len(frames))))
    with pytest.raises(UserError, match=r"torch.int64 tensor of shape \(2,\) .* not torch.float32"):
        validate_agent(agent_class(SPECS["atari"], **SMALL_SIZES[True]))


def test_exception_in_act_is_reported_with_its_line_but_not_for_placeholder_weights():
    def act(self, observations, rng, explore, policy_states=()):
        return self.actor(observations[:, :1])

    with pytest.raises(UserError, match=r"act failed .* at .*test_contract.py:\d+. RuntimeError"):
        validate_agent(make_agent({"act": act}))
    with torch.device("meta"):
        validate_agent(make_agent({"act": act}))


def test_top_level_parameter_or_buffer_is_rejected_unless_it_is_not_persistent():
    agent = make_agent(override_act(lambda self, states: self.actor(states) * self.scale.item()))
    agent.register_buffer("scale", torch.ones(()))
    with pytest.raises(UserError, match=r"act uses scale, .* non-persistent buffer"):
        validate_agent(agent)
    agent.register_buffer("scale", torch.ones(()), persistent=False)
    validate_agent(agent)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_tied_weights_metadata_reads_and_exploration_may_be_outside_the_policy_modules(device):
    def act(self, observations, rng, explore, policy_states=()):
        weight = self.critics[0][0].weight
        actor = self.target_actor if explore else self.actor
        return self.tied_layer(actor(observations.to(weight)) + weight.new_zeros(()))[:, :2]

    with torch.device(device):
        agent = make_agent({"act": act})
        agent.tied_layer = nn.Linear(2, 32, bias=False)
        agent.tied_layer.weight = agent.actor[0].weight
        validate_agent(agent)
        agent.tied_layer.weight = nn.Parameter(torch.zeros(32, 2))
        with pytest.raises(UserError, match=r"act uses tied_layer\.weight"):
            validate_agent(agent)


def test_attribute_that_cannot_be_copied_is_accepted():
    agent = make_agent({})
    agent.lock = threading.Lock()
    validate_agent(agent)


def test_checks_change_neither_the_agent_nor_a_global_generator():
    calls = []

    def act(self, observations, rng, explore, policy_states=()):
        calls.append(explore)
        self.call_count = len(calls)
        self.actor[0].bias.add_(torch.rand(()) + random.random() + np.random.rand())
        return self.actor(observations)

    def get_generator_states():
        return torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state()[1:3])

    agent = make_agent({"act": act})
    weights, generator_states = deepcopy(agent.state_dict()), get_generator_states()
    validate_agent(agent)
    assert set(calls) == {False, True} and not hasattr(agent, "call_count")
    assert get_generator_states() == generator_states
    torch.testing.assert_close(agent.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("method", "task"),
    [
        (method, tasks[0])
        for family, tasks in list_benchmark_tasks().items()
        for method in list_methods(family)
    ],
)
def test_builtin_method_follows_the_contract(method, task):
    settings = apply_smoke_sizes(apply_presets({"method": method, "task": task}))
    agent = validate_configs([settings], workers=None)[0].agent
    validate_agent_class(type(agent))
    arguments = agent.get_init_arguments() | {"spec": agent.spec}
    probe_agent(type(agent)(**arguments))
