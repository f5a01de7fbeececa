"""The ``trainer`` group, whose options are the arguments of Lightning's ``Trainer``.

It has its own parser, so that a suite parses each distinct group once.
"""

import json
from functools import cache
from pathlib import Path
from typing import Any

from jsonargparse import ArgumentParser
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import Timer

from benchmarks.config.hardware import resolve_devices
from benchmarks.config.option_validation import parse_settings, register_parser_mode
from benchmarks.config.settings import Settings, convert_to_list
from benchmarks.config.trainer_merging import add_init_args, get_init_args
from datamodules.runtime.errors import UserError, validate_range
from modules.core.ddp_strategy import SharedRun
from modules.core.trainer_validation import TRAINER_RESTRICTIONS, Restriction, validate_trainer_arguments

STORED_DEFAULTS: Settings = {"accelerator": "auto", "devices": 1, "precision": "32-true", "callbacks": None}
"""The options that resolved settings always have. They have any other only if it differs from its default."""

_NO_TEST_STAGE = Restriction((None,), "The command only fits: use roundtrip evaluate.")
_EPISODE_COUNT = "An evaluation runs whole episodes: set evaluation.episodes or evaluation.every."

COMMAND_RESTRICTIONS = {
    "default_root_dir": Restriction((None,), "It is the run directory, OUT/METHOD/TASK/seedN: set out."),
    "plugins": Restriction(
        (None, []), "The command's plugins write checkpoints atomically and start the ranks: use Python."
    ),
    "enable_checkpointing": Restriction(
        (None, True), "A run resumes from its checkpoint: set checkpoint.every_seconds to save less often."
    ),
    "barebones": Restriction((False,), "A run needs its metrics and checkpoint: use roundtrip speed."),
    "model_registry": Restriction((None,), "The run directory keeps the model: upload RUN/model.ckpt."),
    "sync_batchnorm": Restriction((False,), "Each rank normalizes its own shard: set trainer.devices to 1."),
    "max_epochs": Restriction((None, 1, -1), "A run is one epoch of live experience: set steps."),
    "limit_train_batches": Restriction((None,), "A batch is one agent step: set steps or trainer.max_steps."),
    "log_every_n_steps": Restriction((None,), "Rows are scheduled in environment steps: set logging.every."),
    "limit_val_batches": Restriction((None,), _EPISODE_COUNT),
    "num_sanity_val_steps": Restriction((None, 0), _EPISODE_COUNT),
    "limit_test_batches": _NO_TEST_STAGE,
    "limit_predict_batches": _NO_TEST_STAGE,
}
"""The restrictions that a run directory adds to those of the agents."""

FIXED_OPTIONS = frozenset({*TRAINER_RESTRICTIONS, *COMMAND_RESTRICTIONS} - {"precision"})
"""The options whose supported values are all equivalent."""

NAME_CHOICES = {
    "accelerator": ("auto", "cpu", "cuda", "gpu"),
    "strategy": ("auto", "ddp"),
    "profiler": ("simple", "advanced", "pytorch"),
}
_SHARDING_HINT = (
    "Each method steps several optimizers on shared networks, which ddp (modules.SharedRun) handles."
)


def add_trainer_arguments(parser: ArgumentParser) -> None:
    """Add the arguments of ``Trainer`` to ``parser`` under ``trainer``."""
    parser.add_class_arguments(Trainer, "trainer", instantiate=False, fail_untyped=False, sub_configs=True)
    parser.set_defaults({f"trainer.{name}": value for name, value in STORED_DEFAULTS.items()})


@cache
def get_trainer_parser() -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False, parser_mode=register_parser_mode())
    add_trainer_arguments(parser)
    return parser


def resolve_trainer_settings(trainer_settings: Settings) -> Settings:
    """Validate ``trainer_settings``, and return them in canonical form, with ``STORED_DEFAULTS``."""
    resolved = json.loads(_resolve_json(json.dumps(STORED_DEFAULTS | trainer_settings)))
    return resolved | {"devices": resolve_devices(resolved["devices"], resolved["accelerator"])}


def fill_log_directories(trainer_settings: Settings, log_directory: Path) -> Settings:
    """Return ``trainer_settings`` with ``log_directory`` for each CSV or TensorBoard logger that has none."""
    if isinstance(loggers := trainer_settings.get("logger"), bool | None):
        return trainer_settings
    return trainer_settings | {
        "logger": [_add_save_dir(entry, log_directory) for entry in convert_to_list(loggers)]
    }


def instantiate_trainer_arguments(trainer_settings: Settings, log_directory: Path) -> dict[str, Any]:
    """Return ``trainer_settings`` with an instance for each class. Loggers default to ``log_directory``."""
    parser, settings = get_trainer_parser(), fill_log_directories(trainer_settings, log_directory)
    config = parse_settings(parser, {"trainer": settings})
    try:
        arguments = parser.instantiate(config).trainer
    except (MisconfigurationException, ImportError, TypeError, ValueError) as error:
        raise UserError(f"Cannot instantiate a class in trainer: {' '.join(str(error).split())}") from None
    return {name: arguments[name] for name in settings}


@cache
def _resolve_json(text: str) -> str:
    """Resolve the settings in the JSON ``text``. Unlike a dict, it is hashable and immutable."""
    settings, parser = json.loads(text), get_trainer_parser()
    validate_trainer_arguments(settings)
    for name, (allowed_values, explanation) in COMMAND_RESTRICTIONS.items():
        if name in settings and settings[name] not in allowed_values:
            raise UserError(f"trainer.{name}={settings[name]} is not supported. {explanation}")
    settings["precision"] = "64-true" if str(settings["precision"]).startswith("64") else "32-true"
    settings = {
        name: value
        for name, value in settings.items()
        if name in STORED_DEFAULTS
        or not (name in FIXED_OPTIONS or value == parser.get_default(f"trainer.{name}"))
    }
    _validate_arguments(instantiate_trainer_arguments(settings, Path()))
    if settings["callbacks"]:  # they identify a run, so their defaults are filled in
        config = parse_settings(parser, {"trainer": {"callbacks": convert_to_list(settings["callbacks"])}})
        dump = parser.dump(config, format="json", skip_unset=False, skip_validation=True)
        settings["callbacks"] = json.loads(dump)["trainer"]["callbacks"]
    return json.dumps(settings)


def _validate_arguments(arguments: dict[str, Any]) -> None:
    """Reject the values in ``arguments`` for which the constructor of ``Trainer``, or the fit, would fail."""
    for name, choices in NAME_CHOICES.items():
        value = arguments.get(name, choices[0])
        is_valid_instance = isinstance(value, SharedRun) or (
            name == "profiler" and not isinstance(value, str)
        )
        if not (is_valid_instance or value in choices):
            hint = f" {_SHARDING_HINT}" if name == "strategy" else ""
            description = value if isinstance(value, str) else type(value).__name__
            raise UserError(f"trainer.{name} must be one of {', '.join(choices)}, not {description}.{hint}")
    for name, minimum in {"num_nodes": 1, "max_steps": 1, "min_steps": 0, "fast_dev_run": 0}.items():
        validate_range(minimum, **{f"trainer.{name}": arguments.get(name)})
    try:
        Timer(arguments.get("max_time"))
    except (MisconfigurationException, OverflowError, TypeError):
        raise UserError(
            f"trainer.max_time must be DD:HH:MM:SS, or a mapping such as {{hours: 2}}, "
            f"not {arguments['max_time']}."
        ) from None


def _add_save_dir(entry: Any, log_directory: Path) -> Any:
    mapping = entry if isinstance(entry, dict) else {"class_path": entry}
    needs_save_dir = str(mapping.get("class_path")).rpartition(".")[2] in ("CSVLogger", "TensorBoardLogger")
    if needs_save_dir and "save_dir" not in get_init_args(mapping):
        return add_init_args(mapping, {"save_dir": str(log_directory)})
    return entry
