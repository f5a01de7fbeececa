"""Makes Lightning's callbacks treat each evaluation of a run as a validation epoch."""

from types import SimpleNamespace
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint, ProgressBar

from datamodules import get_datamodule
from datamodules.runtime.errors import UserError
from modules.core.trainer_state import is_last_step, is_stopping_early


class Evaluator(Callback):
    """The base class of a callback that evaluates the policy between agent steps.

    Attributes:
        episodes: The number of episodes in an evaluation.
        has_new_result: Set on every rank after an evaluation. :class:`LoopAdapter` clears it.
    """

    episodes: int
    has_new_result = False


def get_callbacks[CallbackType](trainer: Trainer, callback_type: type[CallbackType]) -> list[CallbackType]:
    """Return the callbacks of ``trainer`` that are instances of ``callback_type``."""
    return [callback for callback in vars(trainer)["callbacks"] if isinstance(callback, callback_type)]


class LoopAdapter(Callback):
    """Calls the validation hooks after each evaluation, and ends the fit when the budget is spent.

    Lightning's validation loop is disabled during a fit: it counts batches, not environment steps, and runs
    after the checkpoint of its step. This callback follows all others but the checkpoint callbacks.
    """

    def __init__(self) -> None:
        self._limit_val_batches: float | None = None

    def setup(self, trainer: Trainer, agent: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if not get_callbacks(trainer, Evaluator):
            checkpoints = get_callbacks(trainer, ModelCheckpoint)
            if get_callbacks(trainer, EarlyStopping) or any(
                str(checkpoint.monitor).startswith("eval/") for checkpoint in checkpoints
            ):
                raise UserError(
                    "A monitored metric is checked after each evaluation: add callbacks.Evaluation()."
                )
        self._limit_val_batches, trainer.limit_val_batches = trainer.limit_val_batches, 0

    def teardown(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if self._limit_val_batches is not None:
            trainer.limit_val_batches, self._limit_val_batches = self._limit_val_batches, None

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        self.teardown(trainer)

    def on_train_start(self, trainer: Trainer, agent: LightningModule) -> None:
        # A resumed run first repeats an evaluation that was interrupted.
        if self._take_new_result(trainer):
            _call_validation_hooks(trainer, agent, get_callbacks(trainer, Callback))

    def on_train_batch_end(self, trainer: Trainer, agent: LightningModule, *arguments: Any) -> None:
        checkpoints = get_callbacks(trainer, ModelCheckpoint)
        for checkpoint in checkpoints:
            # Under manual optimization, ModelCheckpoint ignores train_time_interval and warns on every save.
            checkpoint.on_train_batch_end(trainer, SimpleNamespace(automatic_optimization=True), *arguments)  # type: ignore[arg-type]
        if self._take_new_result(trainer) or (
            is_last_step(trainer) and not get_callbacks(trainer, Evaluator)
        ):
            _call_validation_hooks(trainer, agent, get_callbacks(trainer, Callback))
        elif is_stopping_early(trainer):
            _call_validation_hooks(
                trainer, agent, [checkpoint for checkpoint in checkpoints if not checkpoint.monitor]
            )

    def on_train_epoch_end(self, trainer: Trainer, agent: LightningModule) -> None:
        trainer.should_stop |= get_datamodule(trainer).is_finished

    def _take_new_result(self, trainer: Trainer) -> bool:
        """Return whether a trained policy has just been evaluated. The warm-up is not a plateau."""
        evaluators = [
            evaluator for evaluator in get_callbacks(trainer, Evaluator) if evaluator.has_new_result
        ]
        for evaluator in evaluators:
            evaluator.has_new_result = False
        return bool(evaluators) and trainer.global_step > 0


def _call_validation_hooks(trainer: Trainer, agent: LightningModule, callbacks: list[Any]) -> None:
    for hook_name in (
        "on_validation_start",
        "on_validation_epoch_start",
        "on_validation_epoch_end",
        "on_validation_end",
    ):
        for callback in callbacks:
            if not isinstance(callback, ProgressBar):  # it would show a validation loop that does not run
                getattr(callback, hook_name)(trainer, agent)
