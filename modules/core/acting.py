"""Decorators of an agent's ``act`` method."""

from collections.abc import Callable
from functools import wraps
from typing import Any, cast

import torch
from torch import nn


def mark_capturable[Method: Callable[..., Any]](act: Method) -> Method:
    """Declare that an ``act`` method follows the rules of an update and ignores its ``policy_states``."""
    vars(act)["is_capturable"] = True
    return act


def is_capturable(act: Callable[..., Any]) -> bool:
    return getattr(act, "is_capturable", False)


def run_in_eval_mode[Method: Callable[..., Any]](method: Method) -> Method:
    """Make ``method`` of a module run in evaluation mode without gradients, and restore each mode."""

    @wraps(method)
    def call_method(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Module.eval and Module.__setattr__ would take ten times as long, on every agent step.
        attribute_dicts = [vars(submodule) for submodule in module.modules() if submodule.training]
        for attributes in attribute_dicts:
            attributes["training"] = False
        try:
            with torch.no_grad():
                return method(module, *args, **kwargs)
        finally:
            for attributes in attribute_dicts:
                attributes["training"] = True

    return cast(Method, call_method)
