"""Constructor arguments as plain data, so that a checkpoint rebuilds its agent without unpickling."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any, get_args, get_origin

import numpy as np
from torch import nn

from datamodules.envs.termination import IntervalRule
from datamodules.runtime.errors import UserError

UNSAVED_KEY = "unsaved"
"""The only key of the dict that stands for a value without a plain form. Its value describes the original."""


class Configurable(nn.Module):
    """A module that records its constructor's arguments as plain data, and accepts them in that form too.

    A dataclass is a dict of its fields, and another ``Configurable`` a dict of ``class_path`` and
    ``init_args``. A ``class_path`` is never imported: it must name a class that is already imported.
    """

    host_only_attributes: tuple[str, ...] = ("_passed_arguments", "_default_arguments")
    _passed_arguments: dict[str, Any]
    _default_arguments: dict[str, Any]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__init__" in vars(cls):
            cls.__init__ = _record_arguments(cls.__init__)  # type: ignore[method-assign]

    def on_arguments_recorded(self) -> None:
        """React to a new result of :meth:`get_init_arguments`, at the end of each constructor."""

    def get_init_arguments(self) -> dict[str, Any]:
        """Return the plain arguments, defaults included, from which ``type(self)`` builds this module."""
        return vars(self).get("_default_arguments", {}) | vars(self).get("_passed_arguments", {})


def convert_to_plain_data(value: Any) -> Any:
    """Return ``value`` as nested dicts, lists and scalars."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, list | tuple):
        return [convert_to_plain_data(item) for item in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: convert_to_plain_data(item) for key, item in value.items()}
    if isinstance(value, Configurable):
        return {"class_path": _get_class_path(type(value)), "init_args": value.get_init_arguments()}
    if isinstance(value, IntervalRule) or (dataclasses.is_dataclass(value) and not callable(value)):
        fields = (field.name for field in dataclasses.fields(value) if field.init)
        return {name: convert_to_plain_data(getattr(value, name)) for name in fields}
    if isinstance(value, UnsavedValue):
        return {UNSAVED_KEY: value.description}
    described = value if inspect.isroutine(value) else type(value)
    return {UNSAVED_KEY: f"{described.__module__}.{described.__qualname__}"}


def restore_from_plain_data(value: Any, hint: Any, name: str) -> Any:
    """Invert :func:`convert_to_plain_data` for the argument ``name`` of type ``hint``."""
    if isinstance(value, list) and get_origin(hint) is tuple:
        return tuple(value)
    if not isinstance(value, dict):
        return value
    if value.keys() == {UNSAVED_KEY}:
        return _find_termination_rule(str(value[UNSAVED_KEY])) or UnsavedValue(name, value[UNSAVED_KEY])
    if value.keys() in ({"class_path"}, {"class_path", "init_args"}):
        return _find_imported_class(value["class_path"])(**value.get("init_args", {}))
    if dataclass_type := next(filter(dataclasses.is_dataclass, _iterate_options(hint)), None):
        hints = {field.name: field.type for field in dataclasses.fields(dataclass_type)}
        fields = {key: restore_from_plain_data(item, hints.get(key), key) for key, item in value.items()}
        return dataclass_type(**fields)  # type: ignore[operator]
    return {key: restore_from_plain_data(item, None, f"{name}.{key}") for key, item in value.items()}


@dataclasses.dataclass(frozen=True)
class UnsavedValue:
    """Replaces the argument ``name``, whose value a checkpoint could not hold. Calling it is an error."""

    name: str
    description: str

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise self.make_error()

    def make_error(self) -> UserError:
        return UserError(
            f"{self.name} was {self.description}, which a checkpoint cannot hold. Pass the argument that "
            "contains it to load_from_checkpoint."
        )


def _record_arguments(init: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(init)
    parameters = list(signature.parameters.values())[1:]
    hints = {parameter.name: parameter.annotation for parameter in parameters}
    defaults = {
        parameter.name: parameter.default
        for parameter in parameters
        if parameter.default is not parameter.empty
    }
    positional_names = [
        parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    forwards_keywords = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    @wraps(init)
    def record_and_init(self: Configurable, *args: Any, **kwargs: Any) -> None:
        def restore_argument(name: str, value: Any) -> Any:
            if name not in hints:  # the base class that declares it has its type
                return value
            if isinstance(restored := restore_from_plain_data(value, hints[name], name), UnsavedValue):
                raise restored.make_error()
            return restored

        named_args = dict(zip(positional_names, args, strict=False))
        restored_args = [restore_argument(name, value) for name, value in named_args.items()]
        restored_kwargs = {name: restore_argument(name, value) for name, value in kwargs.items()}
        init(self, *restored_args, *args[len(named_args) :], **restored_kwargs)

        # The constructors of the base classes have finished, so the outermost one writes last.
        passed = named_args | kwargs
        base_defaults = vars(self).get("_default_arguments", {}) if forwards_keywords else {}
        own_defaults = {name: value for name, value in defaults.items() if name not in passed}
        self._default_arguments = base_defaults | convert_to_plain_data(own_defaults)
        self._passed_arguments = convert_to_plain_data(passed)
        self.on_arguments_recorded()

    return record_and_init


def _iterate_options(hint: Any) -> Iterator[Any]:
    """Yield ``hint``, and its members if it is a union."""
    yield hint
    if get_origin(hint) is not dict:
        yield from get_args(hint)


def _get_class_path(cls: type) -> str:
    """Return the shortest path of ``cls``, which does not change when its module moves within a package."""
    parts = cls.__module__.split(".")
    packages = (".".join(parts[:length]) for length in range(1, len(parts)))
    package = next(
        (name for name in packages if _get_module_attribute(name, cls.__name__) is cls), cls.__module__
    )
    return f"{package}.{cls.__qualname__}"


def _get_module_attribute(module_name: str, name: str) -> Any:
    return vars(sys.modules[module_name]).get(name) if module_name in sys.modules else None


def _find_termination_rule(import_path: str) -> Any:
    """Return the function at ``import_path`` if it is a built-in termination rule."""
    module_name, _, name = import_path.rpartition(".")
    is_built_in = module_name.startswith("datamodules.envs.") and name.endswith("_terminal")
    return _get_module_attribute(module_name, name) if is_built_in else None


def _find_imported_class(class_path: Any) -> type[Configurable]:
    module_name, _, name = str(class_path).rpartition(".")
    cls = _get_module_attribute(module_name, name)
    if not (isinstance(cls, type) and issubclass(cls, Configurable)):
        raise UserError(
            f"{class_path} is not an imported objective or encoder. If you trust that code, import "
            f"{module_name} first."
        )
    return cls
