"""The state benchmarks, from their presets to training, policies and reports."""

import json

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from benchmarks.config.lightning_cli import validate_configs
from benchmarks.config.presets import apply_presets, get_method_label
from benchmarks.config.settings import flatten_settings
from benchmarks.evaluate import main as run_evaluate_command
from benchmarks.policy import load_policy
from benchmarks.runs.directory import RunDirectory, record_planned_runs
from benchmarks.train import main as run_train_command
from datamodules import DMCTask, GymTask, ReplayDataModule
from datamodules.envs.episode import Episode
from datamodules.runtime.errors import UserError
from modules import PETS
from tests.helpers.report_inputs import read_comparisons, write_run, write_scores
from tests.helpers.suites import load_suite_arguments, load_suite_text
from tests.helpers.toys import fit_agent, make_small_state_agent

SMOKE = "--config=configs/smoke.yaml"


def train_run(output_directory, *options):
    """Run the train command, and return the run directory and its result."""
    common = ["--threads=1", "--logging.wandb=false", "--model.compile=false", f"--out={output_directory}"]
    run_train_command([*options, *common])
    [path] = output_directory.rglob("result.json")
    return path.parent, json.loads(path.read_text())


def test_mbpo_tasks_have_the_reference_settings():
    tasks = "halfcheetah", "humanoid", "inverted-pendulum"
    runs = validate_configs([apply_presets({"method": "mbpo", "task": task}) for task in tasks], workers=None)
    cheetah, humanoid, pendulum = (run.agent for run in runs)
    assert [run.settings["steps"] for run in runs] == [400_000, 300_000, 20_000]
    assert [run.agent.updates_per_step for run in runs] == [40, 20, 10]
    assert (cheetah.refit_period, pendulum.get_buffer_capacity(0)) == (250, 100_000)
    # The reference keeps five refits, and reaches length 25 after 300,000 steps.
    assert humanoid.get_buffer_capacity(0) == 5 * 100_000
    steps = 20_000, 160_000, 300_000
    assert [humanoid.get_total_rollout_length(step // humanoid.epoch_length) for step in steps] == [1, 13, 25]


def test_mujoco_family_still_selects_bmpo_tasks():
    by_family, by_file = (
        load_suite_arguments("--tasks=mujoco"),
        load_suite_arguments("--config=configs/mujoco.yaml"),
    )
    assert by_family.run_configs == by_file.run_configs and len(by_file.run_configs) == 6


@pytest.mark.parametrize(
    ("options", "agent", "pixels", "action_repeat"),
    [
        ({"method": "mbpo"}, "modules.MBPO", False, 2),
        ({"method": "mbpo", "env.action_repeat": 1}, "modules.MBPO", False, 1),
        ({"method": "sac"}, "modules.PixelSAC", True, 8),
        ({"method": "sac", "env.pixels": False}, "modules.StateSAC", False, 2),
    ],
)
def test_method_and_option_select_dmc_observations(options, agent, pixels, action_repeat):
    settings = flatten_settings(apply_presets({"task": "cartpole-swingup"} | options))
    actual = settings["agent"], settings.get("env.pixels", True), settings["env.action_repeat"]
    assert actual == (agent, pixels, action_repeat)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "cheetah-run", "method": "mbpo", "env.pixels": True}, "pixels and continuous"),
        ({"task": "cheetah-run", "method": "drq", "env.pixels": False}, "states and continuous"),
        ({"task": "CartPole-v1", "method": "der"}, "states and discrete"),
    ],
)
def test_method_that_does_not_fit_the_observations_is_rejected(options, message):
    with pytest.raises(UserError, match=message):
        apply_presets(options)


@pytest.mark.parametrize("preset", ["extends: mbpo", "{family: mujoco, agent: modules.StateSAC}"])
def test_user_preset_for_states_gets_dmc_states(preset, tmp_path):
    (tmp_path / "mine.yaml").write_text(preset)
    settings = apply_presets({"task": "cheetah-run", "method": str(tmp_path / "mine.yaml")})
    assert settings["env"]["pixels"] is False


def test_suite_mixes_pixel_and_state_runs(tmp_path):
    text = """
smoke: true
tasks: [cheetah-run]
variants: {frames: {method: sac}, states: {method: sac, env.pixels: false}, mbpo: {method: mbpo}}
only: {dmc: {evaluation.episodes: 2}, mujoco: {evaluation.episodes: 3}, dmc/mbpo: {steps: 140}}
"""
    runs = validate_configs(load_suite_text(tmp_path, text).run_configs, workers=None)
    actual = [(run.agent.spec.pixels, run.settings["steps"]) for run in runs]
    assert actual == [(True, 240), (False, 120), (False, 140)]
    assert {run.settings["evaluation"]["episodes"] for run in runs} == {2}


@pytest.mark.parametrize(
    ("method", "settings", "metric"),
    [
        ("mbpo", {"epoch_length": 10, "refit_period": 10, "updates_per_step": 1}, "rollouts/buffer"),
        ("pets", {"refit_period": 10}, "loss/forward_model"),
        ("slbo", {"stage_length": 10, "model_updates": 1, "policy_updates": 1, "horizon": 4}, None),
    ],
)
def test_periods_count_environment_steps(method, settings, metric, monkeypatch):
    def record_step(trainer, agent, metrics, step, index):
        if metrics and (metric is None or metric in metrics):
            refit_steps.append(step.env_step)

    monkeypatch.setattr(ReplayDataModule, "sample_initial_states", lambda *_: torch.zeros(4, 3))
    data = ReplayDataModule(DMCTask("pendulum-swingup", action_repeat=4, pixels=False), 84, warmup=41)
    agent, refit_steps = make_small_state_agent(method, data.spec, **settings), []
    fit_agent(agent, data, LambdaCallback(on_train_batch_end=record_step))
    assert refit_steps == [44, 52, 64, 72]  # the first agent steps from 41, 51, 61 and 71 on


def test_reports_separate_states_from_pixels(tmp_path):
    for task in "cheetah-run", "reacher-easy":
        write_run(tmp_path, "sac", 1, 100.0, task=task, method="sac")
        write_run(tmp_path, "sac", 2, 900.0, task=task, method="sac", **{"env.pixels": False})
    unstarted = RunDirectory(tmp_path / "mbpo" / "cheetah-run" / "seed1")
    record_planned_runs(tmp_path, {unstarted: 100_000})
    pixels, states = read_comparisons(tmp_path)
    assert pixels.methods == ["sac"] and pixels.aggregates["sac"]["mean"].value == pytest.approx(0.1)
    assert states.methods == ["mbpo", "sac"] and states.aggregates["sac"]["mean"].value == pytest.approx(0.9)
    assert states.published.empty and not pixels.published.empty
    assert states.title == "DeepMind Control from states, 100,000 steps, 2 tasks"

    scores = write_scores(tmp_path, {("a", "cheetah-run"): [1], ("a", "cheetah-run-states"): [2]})
    assert [comparison.subject for comparison in read_comparisons(scores)] == ["dmc", "dmc_states"]


def test_pets_policy_has_the_derived_rule_without_trust(tmp_path):
    options = "--method=pets", "--task=Hopper-v5", "--env.options.healthy_z_range=[1.0, 2.0]"
    run_directory, _ = train_run(tmp_path, SMOKE, *options, "--steps=84")
    expected_spec = GymTask("Hopper-v5", {"healthy_z_range": [1.0, 2.0]}).get_spec()
    agent = load_policy(run_directory).agent
    assert agent.spec == expected_spec and expected_spec.termination_rule is not None
    assert PETS(**agent.get_init_arguments()).spec == expected_spec  # as load_from_checkpoint builds it


@pytest.mark.slow
def test_dmc_state_run_resumes_exactly_and_records_a_video(tmp_path):
    options = SMOKE, "--method=mbpo", "--task=cheetah-run", "--checkpoint.keep=true"
    _, expected = train_run(tmp_path / "whole", *options)
    train_run(tmp_path / "resumed", *options, "--steps=94")
    run_directory, result = train_run(tmp_path / "resumed", *options)
    assert (result["weights_sha256"], result["score"]) == (expected["weights_sha256"], expected["score"])
    run_evaluate_command([str(run_directory), "--episodes=1", f"--video={tmp_path}/episode.mp4"])
    assert (tmp_path / "episode.mp4").stat().st_size > 10_000


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", ["halfcheetah", "humanoid", "inverted-pendulum", "InvertedDoublePendulum-v5"]
)
def test_bmpo_trains(task, tmp_path):
    _, result = train_run(tmp_path, SMOKE, "--method=bmpo", f"--task={task}")
    assert result["status"] == "finished" and result["updates"] > 0


def test_discrete_state_task_runs_rainbow_on_unclipped_rewards(tmp_path):
    run_directory, result = train_run(tmp_path, SMOKE, "--task=CliffWalking-v1", "--env.max_steps=20")
    assert run_directory.parts[-3] == "rainbow" and result["updates"] > 0
    assert Episode(load_policy(run_directory).make_env(), seed=0).step(np.int64(1)).reward == -100


def test_custom_agent_on_the_rainbow_preset_keeps_its_run_name():
    assert get_method_label("rainbow", "package.Agent") == "package.Agent-rainbow"


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_rainbow_learns_cartpole(seed, tmp_path):
    """Random play scores 22 ± 12 per episode, so a mean of 100 over 10 is 20 standard errors above it."""
    options = "--task=CartPole-v1", "--steps=4000", "--evaluation.every=null", f"--seed={seed}"
    assert train_run(tmp_path, *options)[1]["score"] > 100
