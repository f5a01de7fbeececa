"""Training through emulated graphs equals eager training bitwise, and faulty code runs eagerly."""

from functools import wraps
from types import SimpleNamespace

import pytest
import torch

from benchmarks.config.lightning_cli import resolve_config
from benchmarks.config.presets import apply_presets
from benchmarks.profiling.operation_counts import count_host_operations
from datamodules import ReplayDataModule
from datamodules.runtime.errors import UserError
from modules import StateSAC
from modules.acceleration import executor
from modules.acceleration.cuda_graphs import EmulatedGraph
from modules.acceleration.executor import Executor
from modules.acceleration.state import ReachableState
from modules.core import agent
from tests.helpers.graph_cases import CASES, FAULTS, STEP_COUNT, WARMUP_STEP_COUNT, train_case
from tests.helpers.toys import ReachEnv, ToyTask, fit_agent, make_small_pixel_agent, make_small_state_agent

SLOW_CASES = (
    "dmc/mlr_cycle",
    "dmc/sac",
    "dmc/sac_crop",
    "dmc/rad",
    "dmc/spr",
    "atari/rainbow",
    "atari/drq_eps",
    "atari/spr",
)
"""Presets whose networks, objectives and schedules other cases also exercise."""
SLOW_CASES += ("atari/bbf", "atari/bbf_cycle", "atari/bbf_rr8", "atari/bbf_small")


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=pytest.mark.slow if case in SLOW_CASES else ()) for case in CASES]
)
def test_emulated_graphs_train_and_resume_identically_to_eager_code(case, tmp_path, monkeypatch):
    monkeypatch.setattr(agent, "ACTING_WARMUP_CALL_COUNT", 2)
    _, expected = train_case(*CASES[case], False)
    agents, actual = train_case(*CASES[case], "emulate", checkpoint_directory=tmp_path)
    assert_identical(actual, expected)
    for trained_agent in agents:
        acceleration = trained_agent.describe_acceleration()
        assert (acceleration["cuda_graph"], acceleration["fallback_reasons"]) == ("emulate", [])


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_code_falls_back_to_eager_training_with_the_reason(fault, capsys):
    make_agent, callbacks, reason = FAULTS[fault]
    _, expected = train_case("catch", make_agent, False, *callbacks)
    [trained_agent], actual = train_case("catch", make_agent, "emulate", *callbacks)
    assert_identical(actual, expected)
    acceleration = trained_agent.describe_acceleration()
    assert acceleration["cuda_graph"] is False
    [recorded_reason] = acceleration["fallback_reasons"]
    assert reason in recorded_reason
    assert f"note: {recorded_reason}" in capsys.readouterr().out


@pytest.mark.parametrize("fault", ["python_beta", "reallocated_tensor", "closure_beta", "python_counter"])
def test_without_the_runtime_checks_a_fault_changes_the_emulated_result(fault, monkeypatch):
    monkeypatch.setattr(ReachableState, "find_change", lambda self: None)
    monkeypatch.setattr(executor, "compare_replay", lambda replay, *_: (replay(), None))
    make_agent = FAULTS[fault][0]
    (_, expected), (_, actual) = (train_case("catch", make_agent, mode) for mode in (False, "emulate"))
    with pytest.raises(AssertionError, match="not equal"):
        assert_identical(actual["weights"], expected["weights"])


@pytest.mark.parametrize(
    "read_on_host",
    [
        torch.Tensor.tolist,
        torch.Tensor.cpu,
        torch.Tensor.nonzero,
        lambda x: x[x > 0],
        lambda x: x.sum().item(),
    ],
)
def test_emulated_capture_rejects_a_host_read_and_leaves_tensors_unchanged(read_on_host):
    tensor = torch.ones(3)
    with pytest.raises(RuntimeError, match="on the host"):
        EmulatedGraph().capture_function(lambda: read_on_host(tensor.add_(1)), [])
    assert tensor.tolist() == [1, 1, 1]


def test_replay_samples_from_the_given_generator_and_advances_it():
    def add_noise(offset, rng):
        return offset + torch.randn(offset.shape, generator=rng)

    graph_executor = Executor(graph_type=EmulatedGraph)
    for seed in range(8):
        actual_rng, expected_rng = (torch.Generator().manual_seed(seed) for _ in range(2))
        for size in 5, 5, 40:
            offset = torch.full((size,), seed)
            assert_identical(
                graph_executor.run_function(add_noise, offset, actual_rng), add_noise(offset, expected_rng)
            )
    assert graph_executor.replay_count == 8 * 3 - 2 * executor.WARMUP_CALL_COUNT


def test_unhashable_arguments_that_keep_changing_run_eagerly():
    def double_batch(batch):
        return 2 * batch.values

    graph_executor = Executor(graph_type=EmulatedGraph)
    batches = [
        SimpleNamespace(values=torch.tensor(index)) for index in range(executor.MAX_SIGNATURE_COUNT + 5)
    ]
    outputs = [graph_executor.run_function(double_batch, batch).item() for batch in batches]
    assert outputs == list(range(0, 2 * len(batches), 2))
    assert "keep changing" in graph_executor.fallback_reasons[0]


@pytest.mark.parametrize("method_name", ["learn", "act", "training_step"])
def test_overridden_method_is_called_on_every_step(method_name):
    calls = []

    @wraps(getattr(StateSAC, method_name), updated=())  # Lightning inspects the signature
    def record_call(self, *args):
        calls.append(args)
        return getattr(StateSAC, method_name)(self, *args)

    subclass = type("Subclass", (StateSAC,), {method_name: record_call})
    _, expected = train_case("steer", StateSAC, False)
    [trained_agent], actual = train_case("steer", subclass, "emulate")
    assert_identical(actual, expected)
    assert len(calls) >= STEP_COUNT - WARMUP_STEP_COUNT
    assert trained_agent.describe_acceleration()["cuda_graph"] == "emulate"


def test_replay_buffer_grows_under_a_graph_if_episodes_are_truncated_early(monkeypatch):
    spec, weights = ToyTask("reach").get_spec(), []
    monkeypatch.setattr(ToyTask, "get_spec", lambda _: spec)
    monkeypatch.setattr(ReachEnv, "STEPS", spec.time_limit // 4)
    for cuda_graph in False, "emulate":
        torch.manual_seed(0)
        data = ReplayDataModule(ToyTask("reach"), 90, warmup=60)
        trained_agent = make_small_pixel_agent("rad", spec, batch_size=4, cuda_graph=cuda_graph)
        fit_agent(trained_agent, data)
        assert data.replay_buffer.has_transition.sum() == 90 and data.replay_buffer.capacity > data.capacity
        weights.append(trained_agent.state_dict())
    assert_identical(*weights)
    assert trained_agent.describe_acceleration()["cuda_graph"] == "emulate"


def test_emulation_rejects_compilation():
    data = ReplayDataModule(ToyTask("steer"), 10)
    with pytest.raises(UserError, match=r"model\.compile"):
        fit_agent(make_small_state_agent("sac", data.spec, compile=True, cuda_graph="emulate"), data)


def count_step_operations(case, **overrides):
    method, task = case.split("/")
    return count_host_operations(resolve_config(apply_presets({"method": method, "task": task} | overrides)))


@pytest.mark.parametrize(
    "case", ["playvirtual/reacher-easy", "bmpo/hopper", "pets/pendulum", "slbo/pendulum"]
)
def test_agent_step_has_at_most_20_eager_operations_and_one_synchronization(case):
    counts = count_step_operations(case)
    assert 0 < counts["eager_ops_per_step"] <= 20
    assert counts["host_syncs_per_step"] == 1


def test_operation_counter_counts_the_updates_of_an_uncaptured_step():
    assert count_step_operations("sac/hopper", **{"model.cuda_graph": False})["eager_ops_per_step"] > 200
