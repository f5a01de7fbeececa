"""The packaged suites and presets, and their smoke sizes."""

import pytest
import yaml

from benchmarks import run, train
from benchmarks.config.agents import import_agent_class
from benchmarks.config.lightning_cli import resolve_config, validate_configs
from benchmarks.config.presets import apply_presets, apply_smoke_sizes
from benchmarks.config.settings import flatten_settings
from benchmarks.runs.preflight import validate_run
from modules import PixelSAC
from tests.helpers.suites import load_suite_arguments


@pytest.mark.parametrize(
    ("name", "task_count", "seed_count", "steps"),
    [("dmc100k", 6, 10, 100_000), ("dmc500k", 6, 10, 500_000), ("atari100k", 26, 15, 100_000)],
)
def test_paper_suite_lists_its_runs_and_warns_on_cpu(name, task_count, seed_count, steps, tmp_path, capsys):
    arguments = [
        "--config",
        f"configs/{name}.yaml",
        "--out",
        str(tmp_path / "out"),
        "--trainer.accelerator=cpu",
        "--dry_run",
    ]
    assert run.main(arguments) == 0
    _, warning, *run_lines, _, _ = capsys.readouterr().out.splitlines()
    assert "days per run" in warning and "quickstart" in warning
    assert len(set(run_lines)) == task_count * seed_count
    assert all(line.startswith("playvirtual/") and f" {steps:,} steps" in line for line in run_lines)
    assert not (tmp_path / "out").exists()


def test_dmc_presets_match_the_paper():
    configs = [
        flatten_settings(resolve_config(config))
        for config in load_suite_arguments("--config=configs/dmc500k.yaml").run_configs
    ]
    assert [config["env.action_repeat"] for config in configs] == [2, 8, 4, 4, 2, 4]
    assert [config["model.learning_rate"] for config in configs] == [1e-3, 1e-3, 1e-3, 2e-4, 1e-3, 1e-3]
    for config in configs:
        assert config["data.warmup"] == 1000 * config["env.action_repeat"]
        assert [config[f"model.{key}"] for key in ("batch_size", "window_batch_size", "horizon")] == [
            512,
            128,
            6,
        ]


@pytest.mark.parametrize("task", ["cheetah-run", "boxing", "ant"])
def test_smoke_sizes_are_valid_and_small_for_every_method(task):
    configs = load_suite_arguments(
        "--config=configs/smoke.yaml", "--methods=all", "--tasks", task
    ).run_configs
    validated_runs = validate_configs(configs, workers=None)
    assert len({config["agent"] for config in configs}) >= 3
    for validated_run in validated_runs:
        validate_run(validated_run)
        settings, agent, _ = validated_run
        assert settings["steps"] <= 1000, settings["method"]
        assert sum(parameter.numel() for parameter in agent.parameters()) < 3e6, settings["method"]


def test_quickstart_is_valid_for_every_method_of_the_pixel_learner():
    configs = load_suite_arguments("--config=configs/quickstart.yaml", "--methods=all").run_configs
    configs = [config for config in configs if issubclass(import_agent_class(config["agent"]), PixelSAC)]
    assert len({resolve_config(config)["agent"] for config in configs}) >= 3


@pytest.mark.parametrize(("method", "task"), [("spr", "finger-spin"), ("der", "pong"), ("bmpo", "hopper")])
def test_smoke_sizes_override_one_run_as_the_smoke_suite_does(method, task):
    settings = apply_presets({"method": method, "task": task, "model": {"batch_size": 999, "discount": 0.5}})
    options = [
        "--config=configs/smoke.yaml",
        f"--methods={method}",
        f"--tasks={task}",
        "--model.discount=0.5",
    ]
    [expected] = load_suite_arguments(*options).run_configs
    unchanged_groups = {group: settings.get(group, {}) for group in ("evaluation", "logging")}
    assert flatten_settings(apply_smoke_sizes(settings)) == flatten_settings(expected | unchanged_groups)
    assert settings["model"]["batch_size"] == 999


def test_smoke_sizes_override_earlier_layers_only(tmp_path):
    (tmp_path / "later.yaml").write_text("model.hidden_dim: 5")
    files = ["configs/quickstart.yaml", "configs/smoke.yaml", tmp_path / "later.yaml"]
    [config] = load_suite_arguments(*(f"--config={file}" for file in files), "--model.filters=3").run_configs
    sizes = [config["model"][key] for key in ("batch_size", "window_batch_size", "hidden_dim", "filters")]
    assert sizes == [8, 4, 5, 3]
    assert not load_suite_arguments(
        "--config=configs/dmc100k.yaml", "--config=configs/smoke.yaml"
    ).paper_scale


def test_train_resolves_the_smoke_file_as_a_suite_does(capsys):
    options = ["--config=configs/smoke.yaml", "--task=hopper", "--method=bmpo", "--model.hidden_dim=5"]
    with pytest.raises(SystemExit):
        train.main([*options, "--print_config"])
    actual = flatten_settings(yaml.safe_load(capsys.readouterr().out))
    [expected] = load_suite_arguments(*options).run_configs
    assert flatten_settings(expected).items() <= actual.items()
    assert (actual["steps"], actual["model.rollouts"], actual["model.mpc_candidates"]) == (120, 200, 20)
