"""The LightningCLI that defines the options of one run and instantiates its objects."""

import json
from argparse import SUPPRESS
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from lightning import Trainer, seed_everything
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

from benchmarks.config.agents import add_model_arguments, build_agent, import_agent_class
from benchmarks.config.hardware import ALL_DEVICES, Hardware
from benchmarks.config.logging_options import Logging
from benchmarks.config.option_validation import (
    INSTANTIATION_LINKS,
    PARSE_LINKS,
    get_option_types,
    parse_settings,
    register_parser_mode,
    reject_duplicate_runs,
    validate_keys,
)
from benchmarks.config.rng_state import fork_rng, get_rng_state, set_rng_state
from benchmarks.config.settings import Settings, flatten_settings
from benchmarks.config.trainer_merging import apply_appends
from benchmarks.config.trainer_options import (
    FIXED_OPTIONS,
    add_trainer_arguments,
    fill_log_directories,
    get_trainer_parser,
    resolve_trainer_settings,
)
from benchmarks.runs.init_source import resolve_init_source
from callbacks import Checkpoints, CycleWarmup, Evaluation
from datamodules import EnvSpec, GymTask, ReplayDataModule, Task
from datamodules.envs.registry import find_task
from datamodules.replay.buffer import ReplayBuffer
from datamodules.runtime.errors import UserError, validate_range
from modules.core.agent import Agent
from modules.core.ddp_strategy import SharedRun

DESCRIPTION = """Train one agent, or resume its run. The available options depend on --method and --task.
Their presets override some of the defaults shown: --print_config prints the resolved settings."""


class RunCLI(LightningCLI):
    """Validates a run's settings, and builds its agent, datamodule and callbacks.

    The initial weights depend on the run's seed. The global random state is left unchanged.

    Args:
        settings: The run's settings, with presets applied.
        flags: ``--help`` or ``--print_config``.
        other_options: The calling command's own options, which are suggested for a mistyped key.
    """

    model: Agent
    datamodule: ReplayDataModule
    _parsers: ClassVar[dict[tuple[type, type, bool], LightningArgumentParser]] = {}

    def __init__(
        self, settings: Settings, flags: Sequence[str] = (), other_options: Iterable[str] = ()
    ) -> None:
        self.settings, self.other_options, self.flags = settings, list(other_options), flags
        self.agent_class = import_agent_class(settings["agent"])
        super().__init__(
            self.agent_class,
            self.agent_class.datamodule_class,
            args=list(flags),
            run=False,
            save_config_callback=None,
            seed_everything_default=False,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,  # the run directory stores the settings
            parser_kwargs={
                "exit_on_error": False,
                "description": DESCRIPTION,
                "prog": "roundtrip train",
                "parser_mode": register_parser_mode(),
            },
        )

    def setup_parser(self, *arguments: Any) -> None:
        """Reuse one parser for each agent class and task class, because building a parser is slow."""
        key = self.agent_class, find_task(self.settings["task"])[0], bool(self.flags)
        if key not in self._parsers:
            super().setup_parser(*arguments)
            self._parsers[key] = self.parser
        self.parser = self._parsers[key]

    def add_default_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument("--method", type=str, help="A preset, such as playvirtual, or a preset file.")
        parser.add_argument(
            "--preset", type=list, default=SUPPRESS, help="The copy of a preset file that a run stores."
        )
        parser.add_argument("--task", type=str, help="The task, such as cartpole-swingup or pong.")
        parser.add_argument("--seed", type=int, default=1, help="The seed of every random stream.")
        parser.add_argument("--steps", type=int, help="The budget, in environment steps.")
        parser.add_argument(
            "--out", type=str, default="runs", help="The run directory is OUT/METHOD/TASK/seedN."
        )
        parser.add_argument("--variant", type=str | None, help="Replaces METHOD in the run directory's path.")
        parser.add_argument(
            "--threads",
            type=int | None,
            help="The number of CPU threads per rank. By default all cores are used.",
        )
        parser.add_argument("--agent", type=str, help="The import path of the LightningModule.")
        parser.add_argument(
            "--init_from",
            type=str | dict | None,
            help="A run directory, model.ckpt or policy.pt whose matching weights initialize the agent.",
        )
        parser.add_argument(
            "--ckpt_path",
            type=str | None,
            help="A checkpoint to resume from, if the run has none of its own.",
        )

    def add_core_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        task_type = find_task(self.settings["task"])[0]
        untyped_options = {"options"} if issubclass(task_type, GymTask) else set()
        parser.add_class_arguments(task_type, "env", skip=untyped_options)
        if untyped_options:  # as dict[str, Any], each string in it would be parsed again: "1.10" as 1.1
            parser.add_argument(
                "--env.options", type=dict | None, help="Keyword arguments of the environment."
            )
        add_model_arguments(parser, self.agent_class)
        parser.add_lightning_class_args(self.agent_class.datamodule_class, "data")
        groups = {
            "cycle_warmup": CycleWarmup,
            "evaluation": Evaluation,
            "checkpoint": Checkpoints,
            "logging": Logging,
        }
        for key, group_class in groups.items():
            parser.add_class_arguments(group_class, key)
        if self.flags:  # for the help and the printed config: otherwise the group has its own parser
            add_trainer_arguments(parser)
        for target, source in PARSE_LINKS.items():
            parser.link_arguments(source, target)
        for target, source in INSTANTIATION_LINKS.items():
            parser.link_arguments(source, target, apply_on="instantiate")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        settings: Settings = {"trainer": {}} | self.settings
        if isinstance(settings["trainer"], dict):
            settings["trainer"] = apply_appends(settings["trainer"])
        hints = get_option_types(get_trainer_parser()) | get_option_types(parser)
        validate_keys(settings, hints, self.other_options, {f"trainer.{name}" for name in FIXED_OPTIONS})
        self.trainer_settings = resolve_trainer_settings(settings.pop("trainer"))
        if args:
            settings["trainer"] = fill_log_directories(self.trainer_settings, Path())
        self.config = parse_settings(parser, settings)
        if args:
            parser.parse_args(args, namespace=self.config)
        self.config["seed_everything"] = False  # LightningCLI seeds the process unless it finds this value

    def before_instantiate_classes(self) -> None:
        del self.config["seed_everything"]
        validate_range(0, 2**32 - 1, seed=self.config.seed)
        validate_range(1, threads=self.config.threads)

    def instantiate_classes(self) -> None:
        config = self.config.clone()
        config.pop("model")
        with fork_rng(config.seed):
            self.components = self.parser.instantiate(config)
        self.datamodule = self.components.data
        self.hardware = Hardware.from_settings({"trainer": self.trainer_settings})
        with fork_rng(config.seed):
            self.model = build_agent(self.agent_class, self.settings.get("model", {}), self.datamodule.spec)
            self._rng_state = get_rng_state()
        self.model.validate_datamodule(self.datamodule, self.hardware.world_size)

    def seed_process(self) -> None:
        """Seed the global generators, which continue from their states after the agent's initialization.

        It also sets ``PL_GLOBAL_SEED``. Only a process that a command has started for training calls it.
        """
        seed_everything(self.config.seed, verbose=False)
        set_rng_state(self._rng_state)

    def get_resolved_settings(self) -> Settings:
        """Return the settings as plain data, with the defaults filled in and without ``out``.

        ``init_from``, ``ckpt_path`` and most ``trainer`` options are present only if they are set.
        """
        text = self.parser.dump(self.config, format="json", skip_unset=False, skip_validation=True)
        settings = json.loads(text)
        settings["data"] |= self.datamodule.get_resolved_options()
        settings["model"]["compile"] = self.model.compile_enabled
        del settings["out"], settings["init_from"]
        if settings["ckpt_path"] is None:
            del settings["ckpt_path"]
        if (source := self.settings.get("init_from")) is not None:
            settings["init_from"] = resolve_init_source(source)
        return settings | {"trainer": self.trainer_settings}

    @property
    def replay_bytes(self) -> int:
        """The size of the replay buffer and of the agent's own buffers."""
        data = self.datamodule
        agent_buffer_bytes = self.model.estimate_buffer_bytes(data.steps - data.warmup)
        return ReplayBuffer(data.spec, data.capacity, "meta").nbytes + agent_buffer_bytes

    def check_system_requirements(self, workers: int = 1) -> None:
        """Check that this machine supports ``workers`` concurrent runs, and resolve ``model.compile``."""
        self.datamodule.task.check_system_requirements()
        self.hardware.check_capacity(self.replay_bytes, workers)
        self.datamodule.is_dev_run = bool(self.trainer_settings.get("fast_dev_run"))
        self.model.resolve_compile_option(self.datamodule)

    def build_trainer(self, **arguments: Any) -> Trainer:
        """Build a ``Trainer`` for the run's hardware. The keyword ``arguments`` take precedence."""
        defaults = {
            "accelerator": self.hardware.device_type,
            "devices": self.trainer_settings["devices"],
            "strategy": SharedRun() if self.hardware.world_size > 1 else "auto",
            "precision": self.trainer_settings["precision"],
            "max_epochs": 1,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        return Trainer(**defaults | arguments)


class ValidatedRun(NamedTuple):
    """A valid run: its resolved settings, its agent on the meta device, and the size of its buffers."""

    settings: Settings
    agent: Agent
    replay_bytes: int


def validate_configs(
    run_configs: list[Settings], other_options: Iterable[str] = (), workers: int | None = 1
) -> list[ValidatedRun]:
    """Validate runs without allocating their tensors.

    Args:
        run_configs: The settings of each run, with presets applied.
        other_options: The calling command's own options, which are suggested for a mistyped key.
        workers: The number of concurrent runs that this machine must support. None skips that check.
    """
    validated_runs: list[ValidatedRun] = []
    # Runs that differ only in the name of their task, and have equal specs, are validated once.
    cache: dict[str, tuple[Task, dict[EnvSpec, ValidatedRun]]] = {}
    for settings in run_configs:
        if not workers and flatten_settings(settings).get("trainer.devices") in ALL_DEVICES:
            raise UserError("trainer.devices must be a number for runs that train on another machine.")
        cache_key = repr([find_task(settings["task"])[0], settings | {"task": None}])
        task, runs_by_spec = cache.get(cache_key, (None, {}))
        if not (run := task and runs_by_spec.get(replace(task, name=settings["task"]).get_spec())):
            with torch.device("meta"):
                cli = RunCLI(settings, other_options=other_options)
            if workers:
                cli.check_system_requirements(workers)
            run = ValidatedRun(cli.get_resolved_settings(), cli.model, cli.replay_bytes)
            cache[cache_key] = cli.datamodule.task, runs_by_spec | {cli.model.spec: run}
        validated_runs.append(run._replace(settings=run.settings | {"task": settings["task"]}))
    reject_duplicate_runs([run.settings for run in validated_runs])
    return validated_runs


def resolve_config(
    settings: Settings, other_options: Iterable[str] = (), workers: int | None = 1
) -> Settings:
    """Return ``settings`` with every default filled in, validated as by :func:`validate_configs`."""
    return validate_configs([settings], other_options, workers)[0].settings
