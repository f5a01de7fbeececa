"""Rejects the Trainer arguments that cannot apply to online reinforcement learning."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from lightning import Trainer

from datamodules.runtime.errors import UserError


class Restriction(NamedTuple):
    """The supported values of a Trainer argument, and the reason and alternative for any other."""

    allowed_values: tuple[Any, ...]
    explanation: str


_EVALUATION = "Evaluation is scheduled in environment steps: set evaluation.every, or Evaluation(every=...)."
_CLIPPING = "Each method clips its own gradients, as its paper does: see model.max_gradient_norm on Atari."
_ONE_EPOCH = "A run is one epoch of live experience"

TRAINER_RESTRICTIONS = {
    "precision": Restriction(
        (None, 32, "32", "32-true", 64, "64", "64-true"),
        "Losses and targets need float32. For bfloat16 feature maps on a GPU, set model.bfloat16 true.",
    ),
    "val_check_interval": Restriction((None, 1.0), _EVALUATION),
    "check_val_every_n_epoch": Restriction((None, 1), _EVALUATION),
    "accumulate_grad_batches": Restriction((1,), "Every minibatch is one update: set model.batch_size."),
    "gradient_clip_val": Restriction((None, 0), _CLIPPING),
    "gradient_clip_algorithm": Restriction((None,), _CLIPPING),
    "overfit_batches": Restriction((0,), f"{_ONE_EPOCH}, and has no fixed batches: set fast_dev_run."),
    "min_epochs": Restriction((None, 0), f"{_ONE_EPOCH}: set min_steps."),
    "reload_dataloaders_every_n_epochs": Restriction((0,), f"{_ONE_EPOCH}."),
}


def validate_trainer_arguments(arguments: Mapping[str, Any]) -> None:
    """Raise ``UserError`` if one of the Trainer's ``arguments`` violates ``TRAINER_RESTRICTIONS``."""
    for name, restriction in TRAINER_RESTRICTIONS.items():
        if name in arguments and arguments[name] not in restriction.allowed_values:
            raise UserError(f"trainer.{name}={arguments[name]} is not supported. {restriction.explanation}")


def validate_trainer(trainer: Trainer) -> None:
    """Apply :func:`validate_trainer_arguments` to the attributes of ``trainer``."""
    # A time interval leaves val_check_interval unset.
    validate_trainer_arguments({name: getattr(trainer, name, "a duration") for name in TRAINER_RESTRICTIONS})
