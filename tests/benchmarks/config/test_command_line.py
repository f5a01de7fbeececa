"""The commands' own options and their help."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import evaluate, gpu_check, report, run, speed
from benchmarks.config.command_line import parse_command_options, parse_suite_command
from benchmarks.console import make_parser, run_command


def test_paths_and_options_may_be_interleaved_and_paths_are_not_parsed_as_yaml():
    options = parse_command_options(report.build_parser(), ["1e3", "--out", "null", "[a]", "off"])
    assert (options.paths, options.out) == (["1e3", "[a]", "off"], "null")


def test_values_follow_yaml_1_2():
    options = parse_command_options(evaluate.build_parser(), ["--trust", "run", "--seed=010", "--video=off"])
    assert vars(options) == {
        "run": ["run"],
        "episodes": None,
        "seed": 10,
        "video": "off",
        "trust": True,
        "task": None,
        "rollouts": None,
    }


def test_plus_suffix_appends_to_a_list_option():
    parser = make_parser("test", None)
    parser.add_argument("--names", type=list[str], default=["a"])
    assert parse_command_options(parser, ["--names+=b", "--names+=[c,d]"]).names == ["a", "b", "c", "d"]
    assert parse_command_options(parser, ["--names=[b]", "--names+=off"]).names == ["b", "off"]


def test_own_options_are_separated_from_suite_options():
    arguments = [
        "--seconds=1e-1",
        "--seed=2",
        "--peers",
        "{sac-tau=0.5/ant: off}",
        "--out=a",
        "--model.tau=1",
    ]
    options, command = parse_suite_command(speed.build_parser(), arguments)
    assert vars(options) == {"rounds": 3, "seconds": 0.1, "peers": {"sac-tau=0.5/ant": "off"}, "out": "a"}
    assert command.options == {"seed": 2, "model": {"tau": 1}}

    arguments = ["--dry_run", "--out=1e3", "--config=configs/smoke.yaml"]
    options, command = parse_suite_command(run.build_parser(), arguments)
    assert vars(options) == {"dry_run": True, "speed": None}
    assert (command.files, command.options) == ([Path("configs/smoke.yaml")], {"out": "1e3"})


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        (report, "", "Expected at least one PATH"),
        (report, "runs --ou report", "Did you mean 'out'"),
        (report, "runs --config configs/smoke.yaml", "Unknown option 'config'"),
        (report, "runs --out", "--out has no value"),
        (evaluate, "first second", "Expected one RUN, but got 2"),
        (evaluate, "run --trsut", "Did you mean 'trust'"),
        (evaluate, "run --trust=false", "takes no value"),
        (evaluate, "run --episodes many", 'episodes must be int, not "many"'),
        (evaluate, "run --episodes 1:30", "episodes must be numeric"),
        (evaluate, "run --episodes 0", "episodes must be at least 1"),
        (evaluate, "run --seed null", "seed cannot be null"),
        (speed, "--rounds 0", "must be positive"),
        (speed, "--rounds 1.5", "rounds must be int"),
        (speed, "--peers 3", "peers"),
        (speed, "--tasks pendulum --methods sac --ronds 2", "Did you mean 'rounds'"),
        (speed, "--tasks pendulum --methods sac --peers '{sac/pendulm: a}'", "Did you mean 'sac/pendulum'"),
        (gpu_check, "--runs [0]", "positive integers"),
        (gpu_check, "--runs [a]", "runs"),
        (gpu_check, "--case [spr/pong]", "Did you mean 'cases'"),
    ],
)
def test_invalid_option_prints_one_line(command, arguments, message, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_command(command.main, shlex.split(arguments))
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and exit_info.value.code == 2


@pytest.mark.parametrize(
    ("command", "option"),
    [
        ("run", "--grid.OPTION"),
        ("report", "--out"),
        ("export", "--minari"),
        ("evaluate", "--trust"),
        ("speed", "--peers"),
        ("gpu_check", "--cases"),
    ],
)
def test_help_lists_options_without_importing_torch(command, option):
    program = f"import sys; sys.modules['torch'] = None; from benchmarks.{command} import main; main(['-h'])"
    assert option in subprocess.check_output([sys.executable, "-c", program], text=True)
