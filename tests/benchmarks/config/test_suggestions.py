"""Property: replacing a mistyped name by the name after "Did you mean" makes the input valid."""

import random
import re
from pathlib import Path

import pytest

from benchmarks.config.command_line import parse_command_line, parse_suite_command
from benchmarks.config.loading import read_settings
from benchmarks.config.presets import CONFIG_DIRECTORY, apply_presets, list_methods, merge_run_layers
from benchmarks.config.suite import load_suite
from benchmarks.reporting.options import ReportOptions
from benchmarks.reporting.records import Record
from benchmarks.reporting.selection import validate_options
from benchmarks.run import build_parser
from datamodules.runtime.errors import UserError

METHODS = list_methods()
FILES = sorted(str(path.relative_to(CONFIG_DIRECTORY.parent)) for path in CONFIG_DIRECTORY.rglob("*.yaml"))


def load_suite_options(options):
    load_suite(parse_suite_command(build_parser(), options.split())[1])


def load_run_options(options):
    command = parse_command_line(options.split())
    settings = merge_run_layers(*map(read_settings, command.files), command.options)
    assert not settings.keys() & {"methods", "tasks", "seeds", "grid", "variants", "extends", "defaults"}
    apply_presets(settings)


def validate_report_options(**options):
    records = [Record(method, "pong", "1", 1, 0.0, "finished", Path()) for method in ("spr", "der")]
    validate_options(ReportOptions(**options), records)


CASES = {
    "run_method": (METHODS, lambda name: load_run_options(f"--task=hopper --method={name}")),
    "run_file": (FILES, lambda name: load_run_options(f"--task=pong --config={name}")),
    "suite_method": (
        METHODS,
        lambda name: load_suite_options(f"--tasks=[pong,finger-spin] --methods={name}"),
    ),
    "variant_method": (METHODS, lambda name: load_suite_options(f"--tasks=pong --variants.a.method={name}")),
    "selector": (
        [*METHODS, "hopper", "pong", "dmc"],
        lambda name: load_suite_options(f"--tasks=pong --only.atari/{name}.steps=9"),
    ),
    "report_methods": (["spr", "der"], lambda name: validate_report_options(methods=[name], exclude=["spr"])),
    "report_exclude": (["spr", "der"], lambda name: validate_report_options(methods=["spr"], exclude=[name])),
}


@pytest.mark.parametrize("case", CASES)
def test_suggestion_is_accepted(case):
    (names, load_input), rng = CASES[case], random.Random(0)
    for name in rng.sample(names, min(len(names), 12)):
        index = rng.randrange(len(name) + 1)
        with pytest.raises(UserError) as error_info:
            load_input(f"{name[:index]}zq{name[index:]}")
        [suggestion] = re.findall(r"Did you mean '(.+)'\?", str(error_info.value))
        load_input(suggestion)


@pytest.mark.parametrize("spelling", ["widr", "widst"])
def test_suggested_variant_is_neither_filtered_out_nor_of_another_family(spelling, tmp_path):
    (tmp_path / "suite.yaml").write_text(
        "variants: {wide: {method: sac}, wider: {method: mbpo}, widest: {method: der}}"
    )
    options = f"--config={tmp_path}/suite.yaml --tasks=hopper --methods=[sac] --variants="
    with pytest.raises(UserError, match="Did you mean 'wide'"):
        load_suite_options(options + spelling)
    load_suite_options(options + "wide")


def test_preset_file_is_not_suggested_as_a_suite(tmp_path):
    (tmp_path / "ours.yaml").write_text("extends: sac")
    (tmp_path / "ours_suite.yaml").write_text("tasks: pendulum")
    with pytest.raises(UserError, match=r"Did you mean '.*/ours_suite\.yaml'"):
        load_suite_options(f"--config={tmp_path}/our.yaml")


def test_option_without_a_value_gets_no_unrelated_flag_as_a_suggestion():
    with pytest.raises(UserError, match=r"^--steps has no value\.$"):
        parse_command_line(["--steps"], ("help", "print_config"))
