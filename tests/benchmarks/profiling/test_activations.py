"""The estimate of activation memory on the meta device."""

import pytest
import torch

from benchmarks.config.lightning_cli import validate_configs
from benchmarks.config.presets import apply_presets
from benchmarks.profiling.activations import StorageTracker, estimate_activations
from benchmarks.profiling.estimates import estimate_resources, format_estimates
from benchmarks.profiling.measurement import WorkloadRunner
from modules.acceleration.host_reads import observe_operators


def validate_preset(method, task, **overrides):
    config = apply_presets({"method": method, "task": task} | overrides)
    return config, validate_configs([config], workers=None)[0]


def test_tracker_counts_saved_activations_but_no_view_or_freed_tensor():
    weight, tracker = torch.zeros(1000, device="meta", requires_grad=True), StorageTracker()
    with observe_operators(tracker.run_operator, lambda _: None):
        with torch.no_grad():
            weight.exp().exp().exp().view(10, 100).mul_(2)
        assert (tracker.live_bytes, tracker.peak_bytes) == (0, 8000)
        output = weight.exp().exp().exp()  # the backward pass needs all three
        assert tracker.live_bytes == 12_000
        del output
    assert (tracker.live_bytes, tracker.peak_bytes) == (0, 12_000)


def test_estimate_matches_the_tensors_of_a_real_update():
    _, run = validate_preset("drq", "pong", steps=300, data={"warmup": 100}, model={"compile": False})
    runner, tracker = WorkloadRunner(run.settings, ""), StorageTracker()
    runner.run_updates(1)  # allocates the optimizer's state
    with observe_operators(tracker.run_operator, lambda _: None):
        runner.run_updates(1)
    assert estimate_activations(run.agent, 100) == (pytest.approx(tracker.peak_bytes, rel=0.2), True)


@pytest.mark.parametrize(
    ("method", "task"), [("bbf", "pong"), ("mlr", "cheetah-run"), ("dreamer", "cheetah-run")]
)
def test_activations_grow_with_the_batch_size(method, task):
    key = {"mlr": "window_batch_size"}.get(method, "batch_size")
    small, large = (
        estimate_resources(*validate_preset(method, task, model={key: size}), []) for size in (256, 512)
    )
    assert not large.is_lower_bound and small.training_bytes > 1e9
    assert large.training_bytes == pytest.approx(2 * small.training_bytes, rel=0.15)


def test_a_workload_that_reads_values_makes_the_estimate_a_lower_bound(monkeypatch):
    config, run = validate_preset("der", "pong")
    monkeypatch.setattr(
        type(run.agent), "prepare_step", lambda agent, step: step.replay_buffer.rewards.sum().item()
    )
    estimate = estimate_resources(config, run, [])
    assert estimate.is_lower_bound and "+GB" in format_estimates({"der": (1, estimate)}, 1, False)
