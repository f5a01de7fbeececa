"""The allow-list for constructor arguments that come from an untrusted file.

A value is allowed only if the parameter's annotation declares it as a number, a boolean, None, a ``Literal``
member, or a sequence, mapping or dataclass of those. Other strings are not allowed, since a constructor or
jsonargparse may interpret them as import paths or file names.
"""

import pkgutil
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeAliasType, Union, get_args, get_origin, get_type_hints

from benchmarks.config.settings import Entry, Settings

_TEXT_PARAMETERS = ("observation_key",)
"""Parameters that take any string, because it is used only as a dictionary key."""
_BUILT_IN_CLASS_PATHS = ("modules.networks.ImpalaEncoder",)
"""The classes that a ``class_path`` may name. Their ``init_args`` must be allowed values too."""
_SCALAR_TYPES: dict[Any, tuple[type, ...]] = {
    None: (NoneType,),
    NoneType: (NoneType,),
    bool: (bool,),
    int: (int,),
    float: (int, float),
    Any: (NoneType, bool, int, float),
}


def get_parameter_types(cls: type) -> dict[str, Any]:
    """Return the annotations of the constructor of ``cls``, and of the base classes that take its kwargs."""
    if is_dataclass(cls):
        hints = get_type_hints(cls)
        return {field.name: hints[field.name] for field in fields(cls)}
    parameter_types: dict[str, Any] = {}
    for base in cls.__mro__:
        if constructor := vars(base).get("__init__"):
            hints = get_type_hints(constructor)
            parameter_types = hints | parameter_types
            if "kwargs" not in hints:
                break
    return {name: hint for name, hint in parameter_types.items() if name not in ("return", "kwargs", "spec")}


def find_disallowed_value(arguments: Settings, parameter_types: dict[str, Any], group: str) -> Entry | None:
    """Return the dotted key, under ``group``, and the value of the first argument that is not allowed."""
    for name, value in arguments.items():
        is_text = name in _TEXT_PARAMETERS and type(value) is str
        if name not in parameter_types or not (is_text or is_allowed_value(value, parameter_types[name])):
            return f"{group}.{name}", value
    return None


def is_allowed_value(value: Any, hint: Any) -> bool:
    """Return whether ``value`` is a plain value of the type ``hint``."""
    origin, members = get_origin(hint), get_args(hint)
    if isinstance(hint, TypeAliasType):
        return is_allowed_value(value, hint.__value__)
    if origin is Annotated:
        return is_allowed_value(value, members[0])
    if origin in (Union, UnionType):
        return any(is_allowed_value(value, member) for member in members)
    if origin is Literal:
        return any(type(value) is type(member) and value == member for member in members)
    if isinstance(value, list | tuple):
        if origin is tuple and members[-1] is not Ellipsis:
            return len(value) == len(members) and all(map(is_allowed_value, value, members))
        if hint is Any or origin in (tuple, list, Sequence):
            return all(is_allowed_value(item, members[0] if members else Any) for item in value)
    if isinstance(value, dict):
        if isinstance(hint, type) and value.get("class_path") in _BUILT_IN_CLASS_PATHS:
            return _is_allowed_instance(value, hint)
        if isinstance(hint, type) and is_dataclass(hint):
            return find_disallowed_value(value, get_parameter_types(hint), "") is None
        return origin is dict and all(is_allowed_value(item, members[1]) for item in value.values())
    return type(value) in _SCALAR_TYPES.get(hint, ())


def _is_allowed_instance(value: Settings, base_class: type) -> bool:
    """Return whether ``value``, which names a built-in class, describes an instance of ``base_class``."""
    cls, arguments = pkgutil.resolve_name(value["class_path"]), value.get("init_args", {})
    return (
        issubclass(cls, base_class)
        and value.keys() <= {"class_path", "init_args"}
        and isinstance(arguments, dict)
        and find_disallowed_value(arguments, get_parameter_types(cls), "") is None
    )
