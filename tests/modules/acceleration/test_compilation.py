"""Compiled training equals eager training, and compiles each function once."""

import os
import time

import pytest
import torch
from torch._dynamo.utils import counters

from datamodules import ReplayDataModule
from datamodules.runtime.errors import UserError
from tests.helpers.toys import (
    ToyTask,
    fit_agent,
    make_small_playvirtual,
    make_small_state_agent,
    train_on_random_data,
)


def make_small_agent(task, **settings):
    spec = task.get_spec()
    if spec.pixels:
        return make_small_playvirtual(spec, **settings).double()
    return make_small_state_agent("bmpo", spec, **settings).double()


def count_compiled_graphs():
    return counters["stats"]["unique_graphs"]


def assert_same_weights(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    "task",
    [ToyTask("reach"), pytest.param(ToyTask("catch"), marks=pytest.mark.slow), ToyTask("steer")],
    ids=["sac", "rainbow", "bmpo"],
)
def test_compiled_updates_equal_eager_ones_and_compile_once(task):
    eager_agent, compiled_agent = make_small_agent(task), make_small_agent(task, compile=True)
    compiled_agent.load_state_dict(eager_agent.state_dict())
    initial_graph_count = count_compiled_graphs()
    train_on_random_data(make_small_agent(task, compile=True), 2)
    graph_count = count_compiled_graphs()
    assert graph_count > initial_graph_count
    torch.testing.assert_close(
        train_on_random_data(compiled_agent, 6), train_on_random_data(eager_agent, 6), rtol=1e-6, atol=1e-8
    )
    assert_same_weights(eager_agent, compiled_agent)
    assert count_compiled_graphs() == graph_count


@pytest.mark.slow
def test_compiled_slbo_equals_eager_slbo():
    def train_slbo(compile):
        torch.manual_seed(0)
        data = ReplayDataModule(ToyTask("steer"), 31, warmup=30)
        settings = {"model_updates": 3, "policy_updates": 2, "samples": 128, "horizon": 8}
        agent = make_small_state_agent("slbo", data.spec, compile=compile, **settings)
        fit_agent(agent, data, precision="64-true")
        return agent

    initial_graph_count = count_compiled_graphs()
    assert_same_weights(train_slbo(False), train_slbo(True))
    assert count_compiled_graphs() == initial_graph_count + 2


def test_auto_compiles_only_a_long_run_with_a_compiler_installed(monkeypatch):
    def is_compile_enabled(step_count, compile="auto"):
        data = ReplayDataModule(ToyTask("catch"), step_count, warmup=0)
        agent = make_small_playvirtual(data.spec, compile=compile)
        agent.resolve_compile_option(data)
        return agent.compile_enabled

    assert (is_compile_enabled(100), is_compile_enabled(100_000)) == (False, True)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert is_compile_enabled(100_000) is False
    with pytest.raises(UserError, match="compiler"):
        is_compile_enabled(100, compile=True)


def test_library_of_a_killed_linker_is_removed_before_compiling(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    (tmp_path / "ab").mkdir()
    for name, content in {"killed": b"", "finished": b"\x7fELF", "linking": b""}.items():
        (tmp_path / f"ab/{name}.so").write_bytes(content)
        if name != "linking":
            os.utime(tmp_path / f"ab/{name}.so", (0, 0))
    monkeypatch.setattr(time, "time", lambda: (tmp_path / "ab/linking.so").stat().st_mtime)
    make_small_state_agent("sac", ToyTask("steer").get_spec(), compile=True).configure_optimizers()
    assert {path.stem for path in tmp_path.glob("ab/*")} == {"finished", "linking"}
