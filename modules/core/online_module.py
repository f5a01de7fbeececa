"""The Lightning conventions of an agent: hyperparameters, checkpoints, callbacks, validation and testing."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import replace
from functools import cache
from typing import Any, Literal

import lightning
import torch
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.utilities import AttributeDict, move_data_to_device
from torch import Tensor

from datamodules import EnvSpec, get_datamodule, ranks
from datamodules.datamodule import find_datamodule_key
from datamodules.envs.env_pool import EnvPool
from datamodules.envs.episode import PolicyState
from datamodules.envs.evaluation import run_evaluation_episodes, summarize_episodes
from modules.core.accelerated_module import AcceleratedModule
from modules.core.hyperparameters import Configurable, UnsavedValue
from modules.core.loop_adapter import Evaluator, LoopAdapter, get_callbacks
from modules.core.metric_logging import MetricAverager
from modules.core.trainer_state import advance_global_step
from modules.core.trainer_validation import validate_trainer
from modules.world.model_buffer import ModelBuffer

DEFAULT_EPISODE_COUNT = 10
"""The number of episodes of ``trainer.validate`` and ``trainer.test`` without an ``Evaluation`` callback."""


class OnlineModule(AcceleratedModule, Configurable, ABC):
    """A LightningModule whose batches are agent steps. :class:`~modules.Agent` documents the arguments."""

    host_only_attributes = (
        *Configurable.host_only_attributes,
        *("executor", "_host_update_count", "_trainer", "_current_fx_name", "_hparams", "_hparams_initial"),
    )
    device_update_count: Tensor

    def __init__(
        self, spec: EnvSpec, compile: bool | Literal["auto"], cuda_graph: bool | Literal["emulate"]
    ) -> None:
        super().__init__(compile, cuda_graph)
        self.automatic_optimization = False
        self._log_hyperparams = True  # as save_hyperparameters sets it
        self.spec = spec
        self._host_update_count = 0
        self._is_fitting = False
        self.register_buffer("device_update_count", torch.tensor(0), persistent=False)

    @property
    def updates(self) -> int:
        """The number of updates so far. Code in a graph reads the tensor ``device_update_count`` instead."""
        if self.executor.is_capturing:
            raise RuntimeError("agent.updates is a Python value: read agent.device_update_count in an update")
        return self._host_update_count

    @updates.setter
    def updates(self, update_count: int) -> None:
        self._host_update_count = update_count
        self.device_update_count.fill_(update_count)

    @abstractmethod
    def act_for_evaluation(
        self, observations: Tensor, rng: torch.Generator, policy_states: Sequence[PolicyState]
    ) -> Tensor:
        """Return the actions that an evaluation takes for ``observations``."""

    def on_arguments_recorded(self) -> None:
        self.hparams.clear()
        self.hparams.update(self.get_init_arguments())

    @property
    def hparams_initial(self) -> AttributeDict:
        return AttributeDict(deepcopy(self.get_init_arguments()))

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Trainer | None) -> None:
        vars(LightningModule)["trainer"].fset(self, trainer)
        # No hook runs before Lightning replaces a missing max_epochs with 1,000.
        if trainer is not None and trainer.max_epochs is None:
            trainer.fit_loop.max_epochs = 1

    def configure_callbacks(self) -> list[Callback]:
        trainer, callbacks = self.trainer, list[Callback]()
        if trainer.state.fn != "fit":
            return callbacks
        validate_trainer(trainer)
        # EarlyStopping and ModelCheckpoint then act on validation, not at the end of the only epoch.
        trainer.check_val_every_n_epoch = None
        if trainer.log_every_n_steps and not get_callbacks(trainer, MetricAverager):
            callbacks.append(MetricAverager(trainer.log_every_n_steps * self.spec.env_steps_per_action))
        return callbacks if get_callbacks(trainer, LoopAdapter) else [*callbacks, LoopAdapter()]

    def setup(self, stage: str) -> None:
        self._is_fitting = stage == "fit"
        if self.trainer.precision == "64-true":
            self.double()  # Lightning converts only after loading a checkpoint, which would round its weights
        if isinstance(self.spec.termination_rule, UnsavedValue) and stage != "predict":
            rule = get_datamodule(self.trainer).spec.termination_rule
            self.spec = replace(self.spec, termination_rule=rule)

    def teardown(self, stage: str) -> None:
        super().teardown(stage)
        self._is_fitting = False

    def on_train_start(self) -> None:
        if self.trainer.ckpt_path and self.updates and not self.global_step:  # format 1 stored no step count
            data = get_datamodule(self.trainer)
            advance_global_step(
                self.trainer, (data.env_steps - data.warmup) // self.spec.env_steps_per_action
            )

    def validation_step(self, *_: Any) -> None:
        self._log_episodes("eval", seed_purpose="evaluation")

    def test_step(self, *_: Any) -> None:
        self._log_episodes("test", seed_purpose="test")

    def get_cpu_state_dict(self, prefixes: tuple[str, ...] = ("",)) -> dict[str, Any]:
        """Return the entries with one of ``prefixes``, on the CPU. A shared tensor is copied only once."""
        copy_to_cpu = cache(lambda tensor: tensor.detach().cpu())
        state_dict = self.state_dict(keep_vars=True)
        for name, value in list(state_dict.items()):
            if not name.startswith(prefixes):
                del state_dict[name]
            elif isinstance(value, Tensor):
                state_dict[name] = copy_to_cpu(value)
        return state_dict

    def get_model_checkpoint(self) -> dict[str, Any]:
        """Return what ``load_from_checkpoint`` needs: every network, without replay data or optimizers."""
        checkpoint = {
            "pytorch-lightning_version": lightning.__version__,
            "state_dict": self.get_cpu_state_dict(),
            self.CHECKPOINT_HYPER_PARAMS_KEY: self.get_init_arguments(),
        }
        self.on_save_checkpoint(checkpoint)
        return move_data_to_device(checkpoint, "cpu")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        checkpoint["updates"] = self.updates
        if "optimizer_states" not in checkpoint:  # a checkpoint of weights only
            checkpoint.pop(find_datamodule_key(checkpoint), None)
            for name, module in self.named_modules():
                if isinstance(module, ModelBuffer):
                    empty_buffer = ModelBuffer(module.rows.shape[1]).to(module.rows.dtype)
                    checkpoint["state_dict"].update(empty_buffer.state_dict(prefix=f"{name}."))

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_load_checkpoint(checkpoint)
        self.updates = checkpoint["updates"]
        if not self._is_fitting:
            return
        # A checkpoint from after the end of a fit has completed its epoch, but may have budget left.
        if 0 < (self.trainer.max_epochs or 0) <= checkpoint.get("epoch", 0):
            self.trainer.fit_loop.max_epochs = checkpoint["epoch"] + 1
        for state in checkpoint.get("optimizer_states", []):
            state["state"] = deepcopy(state["state"])  # releases the memory-mapped checkpoint file
            # Loading overwrites this flag with that of the device on which the checkpoint was saved.
            for group in state["param_groups"]:
                group["capturable"] = self.trainer.strategy.root_device.type == "cuda"

    def _log_episodes(self, prefix: str, seed_purpose: str) -> None:
        """Run evaluation episodes on rank 0, and log their summary as ``prefix/NAME``."""
        data, evaluators = get_datamodule(self.trainer), get_callbacks(self.trainer, Evaluator)
        episode_count = evaluators[0].episodes if evaluators else DEFAULT_EPISODE_COUNT
        if vars(self.trainer)["fast_dev_run"]:
            episode_count = 1

        # A constant that is cached in inference mode could not be used in later training.
        @torch.inference_mode(False)
        def evaluate_policy() -> dict[str, float]:
            with closing(EnvPool(data.task, episode_count)) as env_pool:
                episodes = run_evaluation_episodes(
                    self, env_pool, episode_count, data.seed, data.env_steps, seed_purpose=seed_purpose
                )
            assert episodes is not None
            return summarize_episodes(episodes, prefix)

        summary = ranks.broadcast_from_rank_zero(evaluate_policy)
        # Lightning passes a metric named "step" to the loggers as their x-coordinate.
        self.log_dict(summary | {"step": float(data.env_steps)}, batch_size=1, sync_dist=True)
