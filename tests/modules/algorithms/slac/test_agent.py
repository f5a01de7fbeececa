"""SLAC's acting, update, options and presets."""

from functools import partial
from unittest.mock import patch

import pytest
import torch

from benchmarks.config.presets import apply_presets
from datamodules import EnvSpec, ReplayDataModule, StepContext
from datamodules.envs.episode import PolicyState
from datamodules.replay.histories import gather_histories
from datamodules.runtime.errors import UserError
from modules.acceleration.executor import Executor
from modules.acceleration.kernels import KernelSettings
from modules.algorithms.slac import agent as slac
from modules.core.workloads import UPDATE_WORKLOAD, StepBudget
from tests.helpers.slac_agents import make_small_slac
from tests.helpers.toys import ToyTask, make_random_replay_buffer

SPEC = EnvSpec((3, 16, 16), actions=2, discrete=False)


def make_step():
    return StepContext(0, 0, None, make_random_replay_buffer(SPEC, steps=10), seed=0)


def sample_inputs(agent):
    step = make_step()
    generators = {purpose: step.make_generator(purpose) for purpose in agent.generator_purposes}
    return agent.sample_inputs(step.replay_buffer, generators, agent.batch_size)


def compute_sac_loss(agent, batch, random_inputs):
    posterior = agent.compute_model_loss(batch[0], random_inputs["latents"][0])[2]
    return agent.compute_sac_loss(batch, posterior, random_inputs)[0]


def record_sac_arguments(agent, batch):
    """Return the transitions and both actor inputs that ``agent`` derives from ``batch``, with zero noise."""
    noise = [torch.zeros(*windows.is_first.shape, 8, dtype=torch.float64) for windows in batch]
    with patch.object(slac, "compute_sac_losses", return_value=(None, {})) as compute_sac_losses:
        compute_sac_loss(agent, batch, {"latents": noise})
    return compute_sac_losses.call_args.args[1:4]


@pytest.mark.parametrize("sequence_length", [1, 3])
def test_acting_gives_the_actor_inputs_of_the_update(sequence_length):
    agent, replay_buffer = (
        make_small_slac(SPEC, sequence_length=sequence_length).double(),
        make_step().replay_buffer,
    )
    batch = [
        gather_histories(replay_buffer, slots, sequence_length + 1, torch.float64)
        for slots in torch.arange(6).split([2, 4])
    ]
    _, actor_inputs, next_actor_inputs = record_sac_arguments(agent, batch)

    acting_inputs, policy_state = [], PolicyState()
    agent.actor.mlp.register_forward_pre_hook(lambda _, inputs: acting_inputs.append(inputs[0]))
    for slot in range(7):
        agent.act(replay_buffer.frames[slot][None], torch.Generator(), True, [policy_state])
        policy_state.previous_action = replay_buffer.actions[slot].numpy()
    torch.testing.assert_close(torch.cat(acting_inputs[:-1]), actor_inputs)
    torch.testing.assert_close(torch.cat(acting_inputs[1:]), next_actor_inputs)


def test_critics_receive_the_last_transition_of_each_window():
    agent, replay_buffer = make_small_slac(SPEC, discount=0.5).double(), make_step().replay_buffer
    slots = torch.tensor([0, 5, 2, 8])
    replay_buffer.terminal[8] = True
    batch = [gather_histories(replay_buffer, group, 4, torch.float64) for group in slots.split([1, 3])]
    transitions = record_sac_arguments(agent, batch)[0]

    windows = gather_histories(replay_buffer, slots, 4, torch.float64)
    latents = agent.model.sample_history_posterior(windows, torch.zeros(4, 4, 8).double()).latents
    actions, rewards = replay_buffer.actions[slots].double(), replay_buffer.rewards[slots].double()
    discounts = torch.tensor([0.5, 0.5, 0.5, 0]).double()
    torch.testing.assert_close(tuple(transitions), (latents[2], actions, rewards, discounts, latents[3]))


def test_sac_loss_has_no_gradient_for_the_model():
    agent = make_small_slac(SPEC)
    compute_sac_loss(agent, *sample_inputs(agent)).backward()
    names = {name for name, parameter in agent.named_parameters() if parameter.grad is not None}
    assert {name.partition(".")[0] for name in names} == {"actor", "critic", "log_alpha"}


@pytest.mark.parametrize(
    ("method_name", "prefix"),
    [("run_phase_iteration", "model."), ("learn", "")],
    ids=["pretraining", "update"],
)
@pytest.mark.parametrize("batch_size", [2, 6])
def test_step_changes_exactly_its_own_parameters(method_name, prefix, batch_size):
    agent = make_small_slac(SPEC, batch_size=batch_size).double()
    agent.configure_optimizers()
    initial_weights = {name: weight.clone() for name, weight in agent.named_parameters()}
    getattr(agent, method_name)(make_step())
    changed_names = [
        name for name, weight in agent.named_parameters() if not weight.equal(initial_weights[name])
    ]
    assert changed_names == [name for name in initial_weights if name.startswith(prefix)]


@pytest.mark.parametrize(
    ("stochastic_evaluation", "explore", "is_stochastic"),
    [(False, False, False), (False, True, True), (True, False, True)],
)
def test_policy_samples_when_exploring_or_on_request(stochastic_evaluation, explore, is_stochastic):
    agent = make_small_slac(SPEC, stochastic_evaluation=stochastic_evaluation)
    observations = torch.randint(256, (1, 3, 16, 16), dtype=torch.uint8)
    first, second = (agent.act(observations, torch.Generator().manual_seed(seed), explore) for seed in (0, 1))
    assert first.equal(second) != is_stochastic


def test_bfloat16_passes_verification_and_keeps_metrics_in_float32():
    agent = make_small_slac(SPEC)
    agent.configure_optimizers()
    agent.executor = Executor(KernelSettings(gpu_kernels=True, bfloat16=True))
    metrics, acceleration = agent.learn(make_step()), agent.describe_acceleration()
    assert acceleration["bfloat16"] and acceleration["gradient_error"] > 1e-4, acceleration
    assert {value.dtype for value in metrics.values()} == {torch.float32}


@pytest.mark.slow
def test_compiled_losses_equal_eager_losses(monkeypatch):
    """Both losses are traced as for a GPU, where a graph break is an error. No kernel is generated."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    results = []
    for kernels in KernelSettings(), KernelSettings(compile=True, gpu_kernels=True):
        torch.manual_seed(0)
        agent = make_small_slac(SPEC).double()
        agent.configure_optimizers()
        agent.executor = Executor(kernels)
        results.append([agent.run_phase_iteration(make_step()), agent.learn(make_step()), agent.state_dict()])
    assert agent.describe_acceleration()["compile"] and not agent.executor.fallback_reasons
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-8)


def test_workloads_run_and_count_their_units():
    agent, step = make_small_slac(SPEC, updates_per_step=2), make_step()
    agent.configure_optimizers()
    workloads = agent.get_workloads()
    counts = {name: workload.count_units(StepBudget(40, 100, 7)) for name, workload in workloads.items()}
    assert counts == {UPDATE_WORKLOAD: 200, "pretraining": 6}
    has_critic_loss = ["loss/critic" in workload.prepare(step)(step) for workload in workloads.values()]
    assert has_critic_loss == [True, False]
    assert list(make_small_slac(SPEC, pretraining_updates=0).get_workloads()) == [UPDATE_WORKLOAD]


def test_model_checkpoint_restores_the_agent(tmp_path):
    agent = make_small_slac(SPEC)
    torch.save(agent.get_model_checkpoint(), tmp_path / "model.ckpt")
    loaded = slac.SLAC.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    observations = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    assert loaded(observations).equal(agent(observations))
    torch.testing.assert_close(loaded.state_dict(), agent.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_batch_size": 7}, "model_batch_size=7 exceeds batch_size=6"),
        ({"sequence_length": 0}, "sequence_length must be at least 1"),
        ({"pretraining_updates": -1}, "pretraining_updates must be at least 0"),
        ({"decoder_variance": 0}, "decoder_variance must be at least"),
        ({"spec": ToyTask("steer").get_spec()}, "needs images and continuous actions"),
    ],
)
def test_invalid_setting_is_named(settings, message):
    with pytest.raises(UserError, match=message):
        make_small_slac(**{"spec": SPEC} | settings)


def test_world_size_must_divide_the_model_batch():
    data = ReplayDataModule(ToyTask("reach"), 100)
    with pytest.raises(UserError, match="model_batch_size=2 is not divisible by 3 devices"):
        make_small_slac(data.spec).validate_datamodule(data, world_size=3)


def test_preset_has_the_authors_protocol():
    action_repeats = {"finger-spin": 1, "cartpole-swingup": 4, "cheetah-run": 4, "walker-walk": 2}
    for task, action_repeat in action_repeats.items():
        settings = apply_presets({"method": "slac", "task": task})
        assert (settings["env"]["action_repeat"], settings["data"]["warmup"]) == (action_repeat, 10_000)
        assert not settings.get("model")
