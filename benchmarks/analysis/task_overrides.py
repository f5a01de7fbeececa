"""Applies ``--task`` and ``--env.*`` to a run's task, for generalization tests."""

import json
from dataclasses import asdict

from jsonargparse import ArgumentParser

from benchmarks.config.allowed_values import get_parameter_types
from benchmarks.config.option_validation import parse_settings, register_parser_mode, reject_invalid_constant
from benchmarks.config.settings import Settings, flatten_settings, merge_settings
from datamodules import EnvSpec, Task
from datamodules.envs.registry import find_task
from datamodules.runtime.errors import UserError


def override_task(task: Task, name: str | None, overrides: Settings) -> Task:
    """Return ``task`` with another ``name`` and with the ``env`` options ``overrides``.

    A task of the same class inherits the other options of ``task``. Any other has its defaults.
    """
    task_type, name = find_task(task.name if name is None else name)
    options = task_type.get_default_options(name)
    if task_type is type(task):
        run_defaults = task.get_default_options(task.name)
        options = asdict(task) | {
            key: value for key, value in options.items() if run_defaults.get(key) == getattr(task, key)
        }
    return task_type(**merge_settings(options, _parse_overrides(task_type, name, overrides), {"name": name}))


def describe_differences(task: Task, run_task: Task) -> list[str]:
    """Return each setting of ``task`` that differs from that of ``run_task``, with both values."""
    settings, run_settings = (
        flatten_settings(asdict(compared_task), "env.") for compared_task in (task, run_task)
    )
    if type(task) is not type(run_task):  # its other options are compared with their defaults
        run_settings = flatten_settings(asdict(override_task(run_task, task.name, {})), "env.")
    settings, run_settings["task"] = {"task": settings.pop("env.name")} | settings, run_task.name
    return [
        f"{key} is {json.dumps(value)}"
        + (f" instead of {json.dumps(run_settings[key])}" if key in run_settings else "")
        for key, value in settings.items()
        if key not in run_settings or value != run_settings[key]
    ]


def validate_spaces(task: Task, policy_spec: EnvSpec) -> None:
    """Raise ``UserError`` unless a policy for ``policy_spec`` can act in ``task``."""
    actual, expected = describe_spaces(task.get_spec()), describe_spaces(policy_spec)
    if actual != expected:
        raise UserError(f"The policy needs {expected}, but {task.name} has {actual}.")


def describe_spaces(spec: EnvSpec) -> str:
    """Return the observation and action spaces of ``spec`` in words."""
    observations = (
        f"stacks of {spec.frame_stack} frame(s) of shape {spec.frame_shape}"
        if spec.pixels
        else f"states of size {spec.observation_shape[0]}"
    )
    return f"{observations} and {spec.actions} {'discrete' if spec.discrete else 'continuous'} action(s)"


def _parse_overrides(task_type: type[Task], name: str, overrides: Settings) -> Settings:
    """Check the keys and the types of ``overrides`` against the constructor of ``task_type``."""
    hints = {key: hint for key, hint in get_parameter_types(task_type).items() if key != "name"}
    parser = ArgumentParser(exit_on_error=False, parser_mode=register_parser_mode())
    for key, value in overrides.items():
        if key not in hints:
            valid_options = ", ".join(f"env.{option}" for option in hints) or "none"
            raise UserError(
                f"{name} has no option env.{key}. Its options: {valid_options}. For another environment's "
                "options, name it with --task."
            )
        reject_invalid_constant(f"env.{key}", value, hints[key])
        # With typed values, jsonargparse would instantiate a class_path in the constructor's arguments.
        parser.add_argument(f"--env.{key}", type=dict | None if key == "options" else hints[key])
    return parse_settings(parser, {"env": overrides}).as_dict()["env"] if overrides else {}
