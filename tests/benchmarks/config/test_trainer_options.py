"""The ``trainer`` group is the signature of Lightning's Trainer, without the arguments that cannot apply."""

import inspect
import random
import re
import shlex

import pytest
from lightning import Trainer

from benchmarks import train
from benchmarks.config.command_line import parse_command_line
from benchmarks.config.lightning_cli import RunCLI, resolve_config
from benchmarks.config.option_validation import get_option_types
from benchmarks.config.presets import apply_presets
from benchmarks.config.settings import flatten_settings, merge_settings
from benchmarks.config.trainer_options import FIXED_OPTIONS, STORED_DEFAULTS, get_trainer_parser
from benchmarks.config.yaml_io import parse_yaml
from benchmarks.launchers.slurm import SlurmLauncher
from benchmarks.runs.directory import get_identity_config
from datamodules.runtime.errors import UserError
from tests.helpers.small_runs import SAC_SMALL_RUN

BASE_SETTINGS = {"task": "pendulum", "method": "sac"}

# A value other than the default, for each argument that the command supports.
SUPPORTED_VALUES = {
    "accelerator": "cpu",
    "strategy": "ddp",
    "devices": 2,
    "num_nodes": 2,
    "precision": "64-true",
    "logger": True,
    "callbacks": [{"class_path": "lightning.pytorch.callbacks.LearningRateMonitor"}],
    "fast_dev_run": 2,
    "max_steps": 5,
    "min_steps": 5,
    "max_time": {"hours": 1},
    "enable_progress_bar": False,
    "enable_model_summary": True,
    "deterministic": "warn",
    "benchmark": False,
    "inference_mode": False,
    "use_distributed_sampler": False,
    "profiler": "simple",
    "detect_anomaly": True,
    "enable_autolog_hparams": False,
}


def resolve_options(text, *files):
    options = parse_command_line(shlex.split(text)).options
    return resolve_config(apply_presets(merge_settings(BASE_SETTINGS, *files, options)))


def test_every_trainer_argument_is_supported_or_restricted_and_few_identify_a_run():
    assert inspect.signature(Trainer).parameters.keys() == SUPPORTED_VALUES.keys() | FIXED_OPTIONS
    default_settings, resolved = resolve_options(""), resolve_options("", {"trainer": SUPPORTED_VALUES})
    assert default_settings["trainer"] == STORED_DEFAULTS
    assert resolved["trainer"] | {"callbacks": None} == SUPPORTED_VALUES | {"callbacks": None}
    default_identity, identity = map(get_identity_config, (default_settings, resolved))
    changed_keys = {key for key in identity if identity[key] != default_identity.get(key)}
    assert changed_keys == {"trainer.precision", "trainer.callbacks", "trainer.min_steps"}


def test_printed_config_resolves_to_the_same_settings(capsys):
    options = "--task pendulum --method sac --trainer.max_steps 3 --trainer.callbacks+ LearningRateMonitor"
    with pytest.raises(SystemExit):
        train.main([*shlex.split(options), "--print_config"])
    assert resolve_options("", parse_yaml(capsys.readouterr().out, "output")) == resolve_options(options)


def test_callbacks_append_across_layers_and_arguments_reach_the_last_one():
    resolved = resolve_options(
        "--trainer.callbacks+ EarlyStopping --trainer.callbacks.monitor eval/return "
        "--trainer.callbacks.mode max "
        "--trainer.callbacks+=ModelCheckpoint --trainer.callbacks.init_args.save_last true",
        {"trainer": {"callbacks": [{"class_path": "LearningRateMonitor"}]}},
    )
    monitor, early_stopping, checkpoint = resolved["trainer"]["callbacks"]
    assert monitor["class_path"] == "lightning.pytorch.callbacks.LearningRateMonitor"
    assert early_stopping["init_args"].items() >= {"monitor": "eval/return", "mode": "max"}.items()
    assert (checkpoint["init_args"]["save_last"], checkpoint["init_args"]["monitor"]) == (True, None)
    replaced = resolve_options("--trainer.callbacks null", {"trainer.callbacks+": "LearningRateMonitor"})
    assert replaced["trainer"]["callbacks"] is None


@pytest.mark.parametrize(("text", "expected"), [("auto", 1), ("'2'", 2), ("[0,2]", [0, 2]), ("1,3", [1, 3])])
def test_devices_resolve_to_a_count_or_indices(text, expected):
    options = parse_command_line([f"--trainer.devices={text}"]).options
    assert RunCLI(apply_presets(BASE_SETTINGS | options)).trainer_settings["devices"] == expected


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("precision=bf16-mixed", "model.bfloat16"),
        ("val_check_interval=100", "evaluation.every"),
        ("default_root_dir=logs", "set out"),
        ("plugins=[TorchCheckpointIO]", "atomically"),
        ("enable_checkpointing=false", "checkpoint.every_seconds"),
        ("max_epochs=5", "set steps"),
        ("log_every_n_steps=5", "logging.every"),
        ("strategy=fsdp", "SharedRun"),
        ("strategy=DDPStrategy", "SharedRun"),
        ("accelerator=tpu", "one of auto, cpu"),
        ("profiler=fast", "one of simple"),
        ("max_time=1:30", "DD:HH:MM:SS"),
        ("max_steps=0", "at least 1"),
        ("devices=0", "at least 1"),
        ("devices=[0,1]", "GPU indices"),
        ("num_nodes=2", "MASTER_ADDR"),
        ("callbacks+=EarlyStopping", "monitor"),
        ("logger=Missing", "Missing"),
    ],
)
def test_unsupported_argument_is_rejected_before_anything_is_written(option, message, tmp_path):
    with pytest.raises(UserError, match=message):
        train.main([*SAC_SMALL_RUN.get_arguments(tmp_path), f"--trainer.{option}"])
    assert not list(tmp_path.iterdir())


def get_suggestion(error):
    return match[1] if (match := re.search(r"Did you mean '(.+)'\?", str(error))) else None


def test_suggestion_for_a_typo_of_any_option_is_accepted():
    cli, rng = RunCLI(apply_presets(BASE_SETTINGS)), random.Random(0)
    suggestions = set()
    for key in sorted(get_option_types(cli.parser) | get_option_types(get_trainer_parser())):
        spelling = rng.choice([key, key.rpartition(".")[2]])
        index = rng.randrange(len(spelling))
        with pytest.raises(UserError) as error:
            RunCLI(apply_presets(BASE_SETTINGS | {f"{spelling[:index]}_{spelling[index:]}": 1}))
        suggestions.add(get_suggestion(error.value))
    values = flatten_settings(cli.get_resolved_settings()) | {
        "out": "runs",
        "init_from": "run",
        "ckpt_path": "last",
    }
    values |= {f"trainer.{name}": value for name, value in SUPPORTED_VALUES.items()}
    assert len(suggestions) > 40
    RunCLI(apply_presets(BASE_SETTINGS | {key: values[key] for key in suggestions - {None}}))


def test_suggestion_for_a_random_slurm_option_is_accepted(tmp_path):
    rng = random.Random(0)
    for _ in range(200):
        with pytest.raises(UserError) as error:
            SlurmLauncher({"".join(rng.choices("acdefgilmnoprstu_", k=8)): 1}, tmp_path)
        name = get_suggestion(error.value).removeprefix("slurm.")
        value = {"setup": [], "teardown": [], "srun_args": [], "additional_parameters": {}}.get(name, 10)
        assert name in SlurmLauncher({name: value}, tmp_path).parameters


def test_command_option_in_a_file_is_not_suggested_for_itself():
    with pytest.raises(UserError, match="Pass it as --dry_run"):
        RunCLI(apply_presets(BASE_SETTINGS | {"dry_run": True}), other_options=["dry_run"])
