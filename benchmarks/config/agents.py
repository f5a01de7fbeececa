"""Imports an agent's class, and builds the agent from the ``model`` group of its settings."""

import pkgutil
from functools import cache
from typing import Any

from jsonargparse import ArgumentParser

from benchmarks.config.option_validation import get_option_types, parse_settings, register_parser_mode
from benchmarks.config.settings import Settings
from datamodules import EnvSpec
from datamodules.runtime.errors import UserError
from modules.core.agent import Agent
from modules.core.contract import validate_agent_class


def import_agent_class(import_path: Any) -> type[Agent]:
    """Import the subclass of ``Agent`` at ``import_path``, or raise ``UserError``."""
    try:
        agent_class = pkgutil.resolve_name(str(import_path))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import the agent '{import_path}': {error}.") from None
    if not (isinstance(agent_class, type) and issubclass(agent_class, Agent)):
        raise UserError(f"'{import_path}' is not a subclass of modules.Agent.")
    validate_agent_class(agent_class)
    return agent_class


def build_agent(agent_class: type[Agent], model_settings: Settings, spec: EnvSpec) -> Agent:
    """Instantiate an agent. Its initial weights are drawn from PyTorch's global generator.

    Args:
        agent_class: The class to instantiate.
        model_settings: Its constructor arguments as plain data. Each ``class_path`` in them is imported.
        spec: The observation and action spaces of the task.
    """
    parser = _get_model_parser(agent_class)
    arguments = parser.instantiate(parse_settings(parser, {"model": model_settings})).get("model")
    return agent_class(spec=spec, **(arguments.as_dict() if arguments else {}))


def add_model_arguments(parser: ArgumentParser, agent_class: type[Agent]) -> None:
    """Add the constructor arguments of ``agent_class``, except ``spec``, to ``parser`` under ``model``."""
    parser.add_class_arguments(
        agent_class, "model", skip={"spec"}, instantiate=False, fail_untyped=False, sub_configs=True
    )


@cache
def list_model_options(import_path: str) -> frozenset[str]:
    """Return the names of the ``model`` options of the agent class at ``import_path``."""
    keys = get_option_types(_get_model_parser(import_agent_class(import_path)))
    return frozenset(key.split(".")[1] for key in keys if key.startswith("model."))


@cache
def _get_model_parser(agent_class: type[Agent]) -> ArgumentParser:
    parser = ArgumentParser(exit_on_error=False, parser_mode=register_parser_mode())
    add_model_arguments(parser, agent_class)
    return parser
