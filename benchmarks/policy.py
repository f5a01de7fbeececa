"""Saves a trained policy, and loads it without executing or importing code that its file names."""

import dataclasses
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from benchmarks.config.agents import build_agent, import_agent_class
from benchmarks.config.allowed_values import find_disallowed_value, get_parameter_types
from benchmarks.config.presets import list_preset_agents
from benchmarks.config.rng_state import fork_rng
from benchmarks.config.settings import Settings, flatten_settings
from benchmarks.runs.directory import FORMAT_VERSION
from benchmarks.runs.migrations import migrate_settings
from benchmarks.runs.model_file import (
    POLICY_FILE_NAME,
    find_model_checkpoint,
    load_tensor_file,
    remove_unloaded_networks,
    save_model,
)
from datamodules import EnvSpec, Task
from datamodules.envs.episode import PolicyState
from datamodules.envs.registry import find_task
from datamodules.runtime.errors import UserError
from datamodules.runtime.files import open_atomic
from modules import objectives
from modules.core.agent import Agent
from modules.core.hyperparameters import restore_from_plain_data

REQUIRED_SETTINGS = {
    "agent": str,
    "task": str,
    "seed": int,
    "steps": int,
    "threads": int,
    "evaluation.episodes": int,
    "trainer.accelerator": str,
    "trainer.precision": str,
}


class Policy:
    """A callable that maps an observation of :meth:`make_env`, or a batch of them, to actions.

    It acts as in the run's final evaluation, without exploration.

    Attributes:
        agent: The trained agent. A network whose trained weights are not available is absent from it.
        has_all_networks: Whether no network is absent, which requires the run's ``model.ckpt``.
    """

    policy_states: list[PolicyState]
    rng: torch.Generator

    def __init__(self, agent: Agent, settings: Settings, trust: bool, has_all_networks: bool = False) -> None:
        self.agent, self.settings, self.trust = agent, settings, trust
        self.has_all_networks = has_all_networks
        self.reset()

    def __call__(
        self, observation: np.ndarray, previous_action: Any = None, is_episode_start: Any = False
    ) -> Any:
        """Return the action for ``observation``, or one for each row of a batch.

        Args:
            observation: The next observation of the episode, or of each episode in a fixed order.
            previous_action: The action or actions that led to it. By default, the last ones returned.
            is_episode_start: Whether ``observation`` starts a new episode: one flag, or one for each row.
        """
        spec, tensor = self.agent.spec, torch.as_tensor(np.array(observation), device=self.agent.device)
        is_batch = tensor.shape[1:] == spec.observation_shape
        has_valid_shape = is_batch or tensor.shape == spec.observation_shape
        if not has_valid_shape or spec.pixels != (tensor.dtype == torch.uint8):
            raise UserError(
                f"The policy takes {'uint8' if spec.pixels else 'float'} observations of shape "
                f"{spec.observation_shape}, as from make_env(), not {tensor.dtype} {tuple(tensor.shape)}."
            )
        batch = tensor if is_batch else tensor[None]
        self._prepare_states(len(batch), previous_action, is_episode_start)
        actions = self.agent.act(batch, self.rng, False, self.policy_states).cpu().numpy()
        for policy_state, action in zip(self.policy_states, actions, strict=True):
            policy_state.previous_action = action.copy()
        return actions if is_batch else actions[0]

    def reset(self, seed: int = 0) -> None:
        """Clear the per-episode state, such as a plan or a history, and seed the generator with ``seed``."""
        self.policy_states = []
        self.rng = torch.Generator(self.agent.device).manual_seed(seed)

    @property
    def task(self) -> Task:
        return _make_task(self.settings, self.trust)

    def make_env(self) -> gym.Env:
        """Create the run's evaluation environment, with its frame stacking and action scaling."""
        return self.task.make_env(training=False)

    def _prepare_states(self, row_count: int, previous_action: Any, is_episode_start: Any) -> None:
        """Set ``policy_states`` for a batch of ``row_count`` observations, from the arguments of the call."""
        spec = self.agent.spec
        is_start = _reshape_rows("is_episode_start", is_episode_start, (row_count,), allow_scalar=True)
        if len(self.policy_states) != row_count:
            if self.policy_states and self.agent.is_recurrent and not is_start.all():
                raise UserError(
                    f"The policy holds the states of {len(self.policy_states)} episode(s), but received "
                    f"{row_count} observation(s). Call reset() before changing the batch size."
                )
            self.policy_states = [PolicyState() for _ in range(row_count)]
        if previous_action is not None:
            shape = (row_count,) if spec.discrete else (row_count, spec.actions)
            actions = _reshape_rows("previous_action", previous_action, shape)
            for policy_state, action in zip(self.policy_states, actions, strict=True):
                policy_state.previous_action = None if policy_state.is_episode_start else action
        for index in np.flatnonzero(is_start):
            self.policy_states[index] = PolicyState()


def load_policy(path: str | Path, device: str = "cpu", trust: bool = False) -> Policy:
    """Load a run's policy, and the agent's other networks if the run's ``model.ckpt`` is beside it.

    Args:
        path: The run directory, or its ``policy.pt``.
        device: The device of the agent.
        trust: Whether to import the agent, environment and termination rule that the file names, and to
            accept any value in its settings. Otherwise only Roundtrip's agents are built, from plain values.
    """
    policy_path = Path(path) / POLICY_FILE_NAME if Path(path).is_dir() else Path(path)
    saved = _read_policy_file(policy_path)
    settings = saved["settings"]
    if settings["agent"] not in list_preset_agents():
        _require_import_trust(trust, settings["agent"])
    agent_class, spec = import_agent_class(settings["agent"]), saved["spec"]
    options = {key: value for key, value in settings["model"].items() if key != "objectives"}
    _require_allowed_values(trust, options, agent_class, "model")
    checkpoint = find_model_checkpoint(policy_path.parent, saved["model_sha256"], saved["weights"])
    if agent_class.acts_with_termination_rule:
        if rule_path := settings.get("env", {}).get("termination_rule"):
            _require_import_trust(trust, rule_path)
        spec = _make_task(settings, trust).get_spec()
    elif checkpoint:
        spec = _restore_termination_rule(spec, checkpoint)

    agent, added_objectives = None, settings["model"].get("objectives")
    if checkpoint and added_objectives and (trust or _are_built_in_objectives(added_objectives)):
        with suppress(UserError):  # acting does not need an objective, whose module may be missing
            agent = _build_agent(agent_class, settings["model"], spec, path)
    has_all_objectives = agent is not None or not added_objectives
    agent = agent or _build_agent(agent_class, options, spec, path)
    agent.to(device, torch.float64 if settings["trainer"]["precision"] == "64-true" else torch.float32)
    if _get_shapes(saved["weights"]) != _get_shapes(agent.get_policy_state_dict()):
        raise UserError(f"The weights in {path} are not those of a {agent_class.__name__}.")
    is_complete = _load_weights(agent, saved["weights"], checkpoint)
    return Policy(agent, settings, trust, is_complete and has_all_objectives)


def save_policy(agent: Agent, settings: Settings, directory: Path) -> None:
    """Write ``model.ckpt`` to ``directory``, and the policy file of ``agent`` with ``settings``."""
    model_sha256 = save_model(agent, directory)
    spec = dataclasses.asdict(dataclasses.replace(agent.spec, termination_rule=None))
    with open_atomic(directory / POLICY_FILE_NAME) as file:
        torch.save(
            {
                "format": FORMAT_VERSION,
                "settings": settings,
                "spec": spec,
                "weights": agent.get_policy_state_dict(),
                "model_sha256": model_sha256,
            },
            file,
        )


def _read_policy_file(path: Path) -> dict[str, Any]:
    """Return the file's migrated ``settings``, ``spec``, ``weights`` and ``model_sha256``."""
    if not path.exists():
        raise UserError(f"{path} does not exist. A run saves its policy when it finishes.")
    saved = load_tensor_file(path)
    if not isinstance(saved, dict) or saved.get("format") != FORMAT_VERSION:
        raise UserError(f"{path} is not a policy of format {FORMAT_VERSION}.")
    try:
        settings = migrate_settings(json.loads(json.dumps(saved["settings"])))
        flat_settings, spec = flatten_settings(settings), saved["spec"] | {"termination_rule": None}
        is_valid = (
            all(type(flat_settings.get(key)) is expected for key, expected in REQUIRED_SETTINGS.items())
            and all(isinstance(group, dict) for group in (settings["model"], settings.get("env", {})))
            and all(isinstance(weight, torch.Tensor) for weight in saved["weights"].values())
            and not find_disallowed_value(
                spec, get_parameter_types(EnvSpec) | {"termination_rule": None}, "spec"
            )
        )
        if is_valid:
            return {"model_sha256": None} | saved | {"settings": settings, "spec": EnvSpec(**spec)}
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        pass
    raise UserError(f"{path} is damaged: its settings, spec or weights are missing or have the wrong type.")


def _build_agent(agent_class: type[Agent], options: Settings, spec: EnvSpec, path: str | Path) -> Agent:
    try:
        with fork_rng(seed=0):
            return build_agent(agent_class, options, spec)
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UserError(f"Cannot build {agent_class.__name__} from the settings in {path}: {error}") from None


def _load_weights(agent: Agent, policy_weights: dict[str, Any], checkpoint: dict[str, Any] | None) -> bool:
    """Load ``checkpoint``, or else ``policy_weights``. Return whether ``agent`` has kept every network."""
    if checkpoint:
        with suppress(AttributeError, LookupError, RuntimeError, TypeError, ValueError):  # it does not fit
            agent.on_load_checkpoint(checkpoint)
            agent.load_state_dict({name: checkpoint["state_dict"][name] for name in agent.state_dict()})
            return True
    agent.load_state_dict(policy_weights, strict=False)
    has_other_networks = bool(agent.state_dict().keys() - policy_weights.keys())
    remove_unloaded_networks(agent, set(policy_weights))
    return not has_other_networks


def _restore_termination_rule(spec: EnvSpec, checkpoint: dict[str, Any]) -> EnvSpec:
    """Return ``spec`` with the rule that ``checkpoint`` names. A user's rule is not imported: it raises."""
    match checkpoint:
        case {"hyper_parameters": {"spec": {"termination_rule": {"unsaved": str(import_path)}}}}:
            rule = restore_from_plain_data({"unsaved": import_path}, None, "termination_rule")
            return dataclasses.replace(spec, termination_rule=rule)
    return spec


def _are_built_in_objectives(entries: Any) -> bool:
    """Return whether each of ``entries`` names one of Roundtrip's objectives, with allowed values."""
    classes = {
        f"{module_name}.{name}": cls
        for name, cls in vars(objectives).items()
        if isinstance(cls, type) and issubclass(cls, objectives.Objective)
        for module_name in (objectives.__name__, cls.__module__)
    }
    return isinstance(entries, dict) and all(
        isinstance(entry, dict)
        and entry.keys() <= {"class_path", "init_args"}
        and (cls := classes.get(str(entry.get("class_path"))))
        and isinstance(arguments := entry.get("init_args", {}), dict)
        and not find_disallowed_value(arguments, get_parameter_types(cls), "")
        for entry in entries.values()
    )


def _make_task(settings: Settings, trust: bool) -> Task:
    task_type, name = find_task(settings["task"])
    if ":" in name:
        _require_import_trust(trust, name.partition(":")[0])
    options = dict(settings.get("env", {}))
    if not trust:
        options.pop("termination_rule", None)  # an import path, which only model rollouts need
    _require_allowed_values(trust, options, task_type, "env")
    return task_type(**options | {"name": name})


def _reshape_rows(name: str, value: Any, shape: tuple[int, ...], allow_scalar: bool = False) -> np.ndarray:
    """Return a copy of the argument ``name`` with ``shape``. A single row may lack the batch dimension."""
    array = np.array(value)
    if array.shape != shape and not (array.shape == shape[1:] and (allow_scalar or shape[0] == 1)):
        raise UserError(f"{name} must have the shape {shape}, not {array.shape}.")
    return np.broadcast_to(array, shape).copy()


def _get_shapes(weights: dict[str, torch.Tensor]) -> dict[str, torch.Size]:
    return {name: weight.shape for name, weight in weights.items()}


def _require_allowed_values(trust: bool, options: Settings, cls: type, group: str) -> None:
    if not trust and (entry := find_disallowed_value(options, get_parameter_types(cls), group)):
        raise UserError(
            f"The policy sets {entry[0]} to {entry[1]!r:.80}, which is not an allowed value of "
            f"{cls.__name__}. If you trust the file, use --trust or trust=True."
        )


def _require_import_trust(trust: bool, module: str) -> None:
    if not trust:
        raise UserError(
            f"The policy requires importing {module!r}. If you trust that code, use --trust or trust=True."
        )
