"""Normalizes and validates one layer of a suite: a ``--config`` file or the command line."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.config.custom_methods import (
    is_preset_path,
    iterate_method_spellings,
    normalize_method_name,
    restore_custom_method,
)
from benchmarks.config.presets import (
    find_method,
    get_smoke_sizes,
    list_benchmark_tasks,
    list_methods,
)
from benchmarks.config.settings import (
    AXES,
    SUITE_OPTIONS,
    Entry,
    Settings,
    convert_to_list,
    expand_keys,
    group_sections,
    iterate_leaves,
    pop_smoke_option,
    require_mapping,
)
from benchmarks.config.suggestions import make_checked_name_error
from datamodules.envs.dmc import STATE_FAMILY, DMCTask
from datamodules.envs.registry import find_benchmark_task, find_task
from datamodules.runtime.errors import UserError, validate_range

type MethodsBySpelling = dict[str, str]
"""The methods of a suite by normalized name and, for users' presets, also by path."""


class Selector(NamedTuple):
    """The key of an ``only`` section. None matches every run."""

    family: str | None = None
    method: str | None = None
    task: str | None = None
    smoke_family: str | None = None
    """Of a run, the family of its presets, which on DMC depends on its method and options."""

    def matches_run(self, run: "Selector") -> bool:
        return all(expected in (None, actual) for expected, actual in zip(self, run, strict=True))


@dataclass(frozen=True)
class SuiteLayer:
    """One layer, with dotted keys expanded and names in their canonical spelling.

    Attributes:
        options: The suite options that the layer sets, except ``only`` and ``smoke``. ``variants`` maps
            names to run options, ``variant_names`` selects among them, and ``grid`` maps keys to lists.
        shared: The run options that apply to every run.
        only: The run options that apply to the runs that match a selector.
        is_smoke: Whether the smoke sizes of each run's presets precede ``shared``.
    """

    options: Settings
    shared: Settings
    only: dict[Selector, Settings]
    is_smoke: bool

    def select_sections(self, run: Selector) -> list[Settings]:
        """Return the layer's run options that apply to ``run``, in increasing precedence."""
        family = run.smoke_family
        sizes = get_smoke_sizes(family, run.method) if self.is_smoke and family and run.method else {}
        only_sections = [section for selector, section in self.only.items() if selector.matches_run(run)]
        return [sizes, self.shared, *only_sections]


def load_methods(entries: list[Entry]) -> MethodsBySpelling:
    """Return the built-in methods, and the users' methods that the ``entries`` of all layers name."""
    methods: MethodsBySpelling = {name: name for name in list_methods()}
    for key, value in entries:
        if key == "preset":
            stored_method = restore_custom_method(value)
            methods[normalize_method_name(stored_method)] = stored_method
    paths_by_name: dict[str, Path] = {}
    for spelling in dict.fromkeys(filter(is_preset_path, iterate_method_spellings(entries))):
        method, path = find_method(spelling, "*"), Path(spelling).expanduser()
        name = normalize_method_name(method)
        if not (first_path := paths_by_name.setdefault(name, path)).samefile(path):
            raise UserError(f"{first_path} and {path} both name the method '{method}'. Rename one of them.")
        methods[spelling] = methods[name] = method
    return methods


def parse_layer(
    entries: Iterable[Entry],
    source: str,
    is_command_line: bool = False,
    methods: MethodsBySpelling | None = None,
) -> SuiteLayer:
    """Assign each top-level entry of ``source`` to a suite option or a run option, or raise ``UserError``.

    ``methods`` is the result of :func:`load_methods`, by default for ``entries`` alone.
    """
    entries = list(entries)
    methods = methods or load_methods(entries)
    grouped: dict[str, list[Entry]] = defaultdict(list)
    for key, value in entries:
        name, dot, subkey = key.partition(".")
        name = AXES.get(name, name)
        if name in SUITE_OPTIONS:
            grouped[name].append((name + dot + subkey, value))
        else:
            grouped["shared"].append((key, value))

    shared = expand_keys(grouped.pop("shared", []), source)
    shared.pop("preset", None)  # its method is in `methods`
    only: dict[Selector, Settings] = {}
    for text, section in _parse_sections(grouped.pop("only", []), "only", source).items():
        selector = _parse_selector(text, methods)
        if selector in only:
            raise UserError(f"'only.{text}' is set twice in {source}, in different notations.")
        only[selector] = section

    is_smoke = pop_smoke_option(expand_keys(grouped.pop("smoke", []), source))
    options: Settings = {"paper_scale": False} if is_smoke else {}
    for name, group in grouped.items():
        if name == "grid":
            options[name] = _parse_grid(group, source)
        elif name == "methods":
            spellings = _parse_names(expand_keys(group, source)[name], name)
            options[name] = list(dict.fromkeys(_get_method(spelling, methods) for spelling in spellings))
        elif name != "variants":
            options[name] = _OPTION_PARSERS[name](expand_keys(group, source)[name])
        elif is_command_line and not any(isinstance(value, dict) for _, value in group):
            options["variant_names"] = _parse_names(expand_keys(group, source)[name], name)
        else:
            options[name] = _parse_sections(group, name, source)
            for section in options[name].values():
                if "method" in section:
                    section["method"] = _get_method(str(section["method"]), methods)
    return SuiteLayer(options, shared, only, is_smoke)


def _parse_sections(entries: list[Entry], option: str, source: str) -> dict[str, Settings]:
    """Parse the ``entries`` of ``option``, ``variants`` or ``only``, into run options by section name."""
    parsed = {}
    for name, section_entries in group_sections(entries).items():
        parsed[name] = expand_keys(section_entries, f"{option}.{name} of {source}")
        allowed_keys = {"method"} if option == "variants" else set()
        _reject_suite_options(parsed[name].keys() - allowed_keys, f"{option}.{name}")
    return parsed


def _get_method(spelling: str, methods: MethodsBySpelling) -> str:
    """Look ``spelling`` up in ``methods``. An unknown one is kept, and rejected once the tasks are known."""
    return methods.get(spelling) or methods.get(normalize_method_name(spelling), spelling)


def _parse_grid(entries: list[Entry], source: str) -> dict[str, list[Any]]:
    leaves: list[Entry] = []
    for key, value in entries:
        subkey = key.removeprefix("grid.")
        leaves += iterate_leaves(require_mapping(value, key) if key == "grid" else {subkey: value})
    _reject_suite_options(expand_keys(leaves, f"the grid of {source}"), "grid")
    for key, values in leaves:
        if values in ([], {}):
            raise UserError(f"grid.{key} has no values.")
    return {
        key: list({repr(value): value for value in convert_to_list(values)}.values())
        for key, values in leaves
    }


def _parse_selector(text: str, methods: MethodsBySpelling) -> Selector:
    spellings = text.split("/")
    terms: list[Entry] = []
    for index, term in enumerate(spellings):
        method_name = normalize_method_name(Path(term).stem if is_preset_path(term) else term)
        if term.lower() in list_benchmark_tasks():
            terms.append(("family", term.lower()))
        elif method_name in methods or is_preset_path(term):
            terms.append(("method", methods.get(method_name, term)))
        else:
            try:
                terms.append(("task", find_task(term)[1]))
            except UserError:
                raise _make_unknown_term_error(spellings, index, methods) from None
    selector = Selector(**dict(terms))
    task_match = find_benchmark_task(selector.task) if selector.task else None
    families = set(filter(None, (selector.family, task_match[0].family if task_match else None)))
    is_builtin = selector.method in list_methods()
    if (
        len(set(terms)) > len(dict(terms))
        or len(families) > 1
        or (
            is_builtin
            and any(
                selector.method not in (None, *_list_selectable_methods(str(family))) for family in families
            )
        )
    ):
        raise UserError(f"only.{text} can match no run: a run must match every term of the selector.")
    return selector


def _make_unknown_term_error(spellings: list[str], index: int, methods: MethodsBySpelling) -> UserError:
    """Return the error for ``spellings[index]``, suggesting a term with which the selector is valid."""
    families = list_benchmark_tasks()
    candidates = [*families, *methods.values(), *(task for tasks in families.values() for task in tasks)]

    def parse_candidate(candidate: str) -> Selector:
        return _parse_selector("/".join([*spellings[:index], candidate, *later_terms]), methods)

    # With a second unknown term, no candidate could be valid.
    later_terms = [term for term in spellings[index + 1 :] if term.lower() in map(str.lower, candidates)]
    return make_checked_name_error(
        "family, method or task in only:", spellings[index], candidates, parse_candidate
    )


def _list_selectable_methods(family: str) -> list[str]:
    """Return the methods that run on the benchmark tasks of ``family``, from pixels or from states."""
    return list_methods(family) + (list_methods(STATE_FAMILY) if family == DMCTask.family else [])


def _reject_suite_options(keys: Iterable[str], section: str) -> None:
    for key in sorted(keys):
        if (option := AXES.get(key, key)) in SUITE_OPTIONS:
            raise UserError(f"{section} cannot set '{key}'. Set '{option}' at the top level of the suite.")


def _parse_tasks(value: Any) -> list[str]:
    """Replace a family's name with its benchmark tasks."""
    families = list_benchmark_tasks()
    spellings = [task for name in _parse_names(value, "tasks") for task in families.get(name.lower(), [name])]
    return list(dict.fromkeys(find_task(spelling)[1] for spelling in spellings))


def _parse_seeds(value: Any) -> list[int]:
    seeds = convert_to_list(value)
    if invalid := [seed for seed in seeds or [[]] if type(seed) is not int]:
        raise UserError(f"seeds must be one or more integers, not {invalid[0]!r:.80}.")
    validate_range(0, 2**32 - 1, seeds=min(seeds), seed=max(seeds))
    return list(dict.fromkeys(seeds))


def _parse_workers(value: Any) -> int | str:
    if value != "auto" and not (type(value) is int and value >= 1):
        raise UserError(f"workers must be a positive integer or 'auto', not {value!r:.80}.")
    return value


def _parse_output_directory(value: Any) -> Path | None:
    if value is None:
        return None
    if isinstance(value, bool | list | dict) or not str(value) or not str(value).isprintable():
        raise UserError(f"out must be the path of a directory, not {value!r:.80}.")
    try:
        return Path(str(value)).expanduser()
    except RuntimeError:
        raise UserError(f"out={value} starts with the home directory of an unknown user.") from None


def _parse_slurm(value: Any) -> Settings | bool:
    if not isinstance(value, bool | dict):
        raise UserError(f"slurm must be true, false or a mapping of Slurm options, not {value!r:.80}.")
    return value


def _parse_paper_scale(value: Any) -> bool:
    if not isinstance(value, bool):
        raise UserError(f"paper_scale must be true or false, not {value!r:.80}.")
    return value


_OPTION_PARSERS = {
    "tasks": _parse_tasks,
    "seeds": _parse_seeds,
    "workers": _parse_workers,
    "out": _parse_output_directory,
    "slurm": _parse_slurm,
    "paper_scale": _parse_paper_scale,
}


def _parse_names(value: Any, option: str) -> list[str]:
    names = convert_to_list(value)
    if not names or any(isinstance(name, list | dict | None) for name in names):
        raise UserError(f"{option} must be a name or a non-empty list of names, not {value!r:.80}.")
    return list(dict.fromkeys(map(str, names)))
