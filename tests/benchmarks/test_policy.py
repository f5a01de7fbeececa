"""Saved policies: score reproduction, video output, and safe loading of untrusted files."""

import json
import os
import subprocess
import sys

import imageio_ffmpeg
import pytest
import torch

from benchmarks import evaluate, train
from benchmarks.config.agents import import_agent_class
from benchmarks.config.allowed_values import find_disallowed_value, get_parameter_types
from benchmarks.config.lightning_cli import validate_configs
from benchmarks.config.settings import flatten_settings, merge_settings
from benchmarks.policy import load_policy
from datamodules.runtime.errors import UserError
from datamodules.runtime.seeding import derive_seed
from tests.helpers.paths import FORMAT1_FIXTURES
from tests.helpers.suites import load_suite_arguments

STORED_RUNS = FORMAT1_FIXTURES / "finished"


def train_smoke_run(output_directory, options):
    """Train a smoke run with ``options`` in this process, and return its run directory and score."""
    [config] = load_suite_arguments(
        "--config=configs/smoke.yaml", "--logging.wandb=false", *options.split()
    ).run_configs
    (output_directory / "run.json").write_text(json.dumps(config))
    assert train.main([f"--config={output_directory}/run.json", f"--out={output_directory}"]) == 0
    [run_directory] = output_directory.glob("*/*/seed1")
    return run_directory, json.loads((run_directory / "result.json").read_text())["score"]


@pytest.mark.parametrize(
    ("options", "video"),
    [
        ("--tasks alien --methods curl --env.max_steps 60 --evaluation.episodes 3", "episode.gif"),
        ("--tasks hopper --methods bmpo --trainer.precision 64-true", "episode.MP4"),
        ("--tasks pendulum --methods slbo", "episode.mp4"),
        ("--tasks walker2d --methods pets", None),
        ("--tasks MountainCarContinuous-v0 --methods mbpo --env.max_steps 30", "episode.gif"),
    ],
)
def test_evaluate_reproduces_the_final_score(options, video, tmp_path, capsys):
    run_directory, score = train_smoke_run(tmp_path, options)
    evaluate.main([str(run_directory), *[f"--video={tmp_path}/{video}"] * bool(video)])
    assert f"Scored {score:.4f} " in capsys.readouterr().out and score != 0
    if video:
        metadata, first_frame, *_, last_frame = imageio_ffmpeg.read_frames(str(tmp_path / video))
        assert (
            metadata["codec"].startswith("gif" if video.endswith("gif") else "h264")
            and first_frame != last_frame
        )


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ("--tasks tests.helpers.toys:Catch-v0", (4, 84, 84)),
        ("--tasks tests.helpers.toys:toys/Reach-v0 --env.image_size 24 --model.crop_size 20", (9, 24, 24)),
    ],
)
def test_policy_of_custom_pixel_task_reproduces_its_score(options, shape, tmp_path):
    run_directory, score = train_smoke_run(tmp_path, options)
    with pytest.raises(UserError, match=r"importing 'tests\.helpers\.toys'"):
        evaluate.main([str(run_directory)])
    policy = load_policy(run_directory / "policy.pt", trust=True)
    env, episode_return, done = policy.make_env(), 0, False
    observation, _ = env.reset(seed=derive_seed(1, "evaluation", policy.settings["steps"], 0))
    assert observation.shape == shape and len(policy(observation[None].repeat(5, 0))) == 5
    while not done:
        observation, reward, *done_flags, _ = env.step(policy(observation))
        episode_return, done = episode_return + reward, any(done_flags)
    assert episode_return == score
    with pytest.raises(UserError, match="uint8 observations of shape"):
        policy(observation / 255)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_loading_executes_no_code_from_the_file(tmp_path, monkeypatch):
    run_directory, _ = train_smoke_run(tmp_path, "--tasks pendulum --methods sac")
    (tmp_path / "untrusted_module.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    saved = torch.load(run_directory / "policy.pt")

    def load_with_overrides(**settings):
        torch.save(saved | {"settings": saved["settings"] | settings}, tmp_path / "untrusted.pt")
        return load_policy(tmp_path / "untrusted.pt").make_env()

    load_with_overrides(
        model=saved["settings"]["model"] | {"objectives": {"x": {"class_path": "untrusted_module.X"}}}
    )
    for settings in [
        {"seed": Payload(tmp_path / "executed")},
        {"agent": "untrusted_module.Agent"},
        {"task": "untrusted_module:Env-v0"},
        {"model": {"ensemble": {"class_path": "untrusted_module.X"}}},
        {
            "task": "Pendulum-v1",
            "agent": "modules.PETS",
            "env": {"termination_rule": "untrusted_module.rule"},
        },
    ]:
        with pytest.raises(UserError, match=r"more than tensors|requires importing|not an allowed value"):
            load_with_overrides(**settings)
    assert not (tmp_path / "executed").exists() and "untrusted_module" not in sys.modules


@pytest.fixture
def marker_module(tmp_path, monkeypatch):
    """An importable module. A test checks ``sys.modules`` for it."""
    (tmp_path / "marker_module.py").write_text("class Name: ...")
    monkeypatch.syspath_prepend(tmp_path)
    yield "marker_module"
    sys.modules.pop("marker_module", None)


def save_modified_policy(run, overrides, path):
    saved = torch.load(STORED_RUNS / run / "seed1/policy.pt", weights_only=True)
    torch.save(saved | {"settings": merge_settings(saved["settings"], overrides)}, path)
    return path


@pytest.mark.parametrize("run", ["pets/pendulum", "bmpo/hopper", "slbo/pendulum", "playvirtual/breakout"])
def test_import_path_is_rejected_in_every_model_and_env_option(run, marker_module, tmp_path):
    settings = load_policy(STORED_RUNS / run / "seed1").settings
    keys = {key for key in flatten_settings(settings) if key.startswith(("model.", "env."))} - {
        "model.objectives"
    }
    keys |= {key.rpartition(".")[0] for key in keys} | {"env", "agent"}
    import_path = f"{marker_module}.Name"
    values = [import_path, [import_path], {"class_path": import_path}, f"{{class_path: {import_path}}}"]
    for index, key in enumerate(sorted(keys)):
        for value in (import_path, values[1 + index % 3]):
            path = save_modified_policy(run, {key: value}, tmp_path / "policy.pt")
            with pytest.raises(UserError, match=r"not an allowed value|requires importing|is damaged"):
                load_policy(path).make_env()
            assert marker_module not in sys.modules, (key, value)


def test_gymnasium_termination_rule_and_string_options_require_trust(marker_module, tmp_path):
    overrides = {
        "task": "Pendulum-v1",
        "env": {"termination_rule": f"{marker_module}.Name", "options.g": 3.0},
    }
    path = save_modified_policy("slbo/pendulum", overrides, tmp_path / "policy.pt")
    policy = load_policy(path)
    assert policy.task.get_spec().termination_rule is None and policy.make_env().unwrapped.g == 3
    assert marker_module not in sys.modules

    save_modified_policy("slbo/pendulum", overrides | {"env.options.render_mode": "rgb_array"}, path)
    with pytest.raises(UserError, match=r"env\.options .* not an allowed value"):
        load_policy(path).make_env()
    task = load_policy(path, trust=True).task
    assert task.options["render_mode"] == "rgb_array" and task.get_spec().termination_rule.__name__ == "Name"


def test_the_options_of_every_preset_are_allowed_without_trust():
    options = ["--config=configs/smoke.yaml", "--methods=all", "--tasks=[pong,finger-spin,hopper]"]
    for run in validate_configs(load_suite_arguments(*options).run_configs, workers=None):
        arguments = {key: value for key, value in run.settings["model"].items() if key != "objectives"}
        parameter_types = get_parameter_types(import_agent_class(run.settings["agent"]))
        assert find_disallowed_value(arguments, parameter_types, "model") is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"evaluation": None}, "is damaged"),
        ({"seed": "1"}, "is damaged"),
        ({"seed": torch.ones(2)}, "is damaged"),
        ({"agent": "modules.SharedRun"}, "requires importing"),
        ({"model.ensemble.hidden_dim": 9}, "are not those of a PETS"),
        ({"model.ensemble.hidden_dim": -1}, "Cannot build PETS"),
    ],
)
def test_policy_with_inconsistent_settings_is_rejected(overrides, message, tmp_path):
    with pytest.raises(UserError, match=message):
        load_policy(save_modified_policy("pets/pendulum", overrides, tmp_path / "policy.pt"))


def test_trusted_policy_must_name_an_agent_class(tmp_path):
    path = save_modified_policy("pets/pendulum", {"agent": "modules.SharedRun"}, tmp_path / "policy.pt")
    with pytest.raises(UserError, match="not a subclass"):
        load_policy(path, trust=True)


# Third-party libraries are imported before the first snapshot, since they add warning filters themselves.
GLOBAL_STATE_SCRIPT = """
import logging, os, pickle, random, sys, warnings
import ale_py, cv2, gymnasium, lightning.pytorch.cli, numpy, ruamel.yaml, torch

def get_global_state():
    logger_names = ("", "lightning", "lightning.pytorch", "lightning.fabric")
    return {
        "environment": dict(os.environ),
        "warning filters": list(warnings.filters),
        "log levels": [logging.getLogger(name).level for name in logger_names],
        "sys.path": list(sys.path),
        "rng": pickle.dumps([random.getstate(), numpy.random.get_state(), torch.get_rng_state().tolist()]),
    }

expected = get_global_state()
from benchmarks.policy import load_policy
for path in sys.argv[1:]:
    load_policy(path)
for name, actual in get_global_state().items():
    assert actual == expected[name], f"{name} changed"
"""


def test_importing_and_loading_a_policy_preserve_global_state():
    run_directories = sorted(STORED_RUNS.glob("*/*/seed1"))
    assert len(run_directories) == 5
    environment = {
        key: value for key, value in os.environ.items() if key not in ("MUJOCO_GL", "PL_GLOBAL_SEED")
    }
    subprocess.run([sys.executable, "-c", GLOBAL_STATE_SCRIPT, *run_directories], env=environment, check=True)


def test_evaluate_needs_ffmpeg_only_for_a_video(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    monkeypatch.delitem(sys.modules, "benchmarks.runs.video", raising=False)
    run_directory = str(STORED_RUNS / "slbo/pendulum/seed1")
    assert evaluate.main([run_directory]) == 0
    with pytest.raises(ImportError, match="imageio_ffmpeg"):
        evaluate.main([run_directory, f"--video={tmp_path}/episode.gif"])
