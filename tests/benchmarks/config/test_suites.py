"""Suite expansion: precedence of layers, run names, and rejection of ambiguous input."""

import json
from functools import partial

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import PendulumEnv
from gymnasium.envs.registration import EnvSpec

from benchmarks import train
from benchmarks.config.command_line import CommandLine, parse_command_line
from benchmarks.config.lightning_cli import RunCLI, resolve_config, validate_configs
from benchmarks.config.loading import read_settings, read_stored_config
from benchmarks.config.presets import apply_presets
from benchmarks.config.settings import flatten_settings
from benchmarks.config.suite import MAX_RUNS, load_suite
from benchmarks.config.yaml_io import dump_yaml
from datamodules.runtime.errors import UserError
from tests.helpers.suites import load_suite_arguments, load_suite_text

BASE_SUITE = "tasks: [pendulum]\nmethods: [sac]\n"


@pytest.fixture
def load_text(tmp_path):
    return partial(load_suite_text, tmp_path)


def get_names(suite):
    return [config["variant"] or config["method"] for config in suite.run_configs]


def test_later_layers_take_precedence(tmp_path):
    (tmp_path / "study.yaml").write_text("""
        tasks: [cheetah-run, Pong]
        methods: [spr]
        model: {batch_size: 1, hidden_dim: 1, discount: 0.5}
        only: {atari/spr: {model.discount: 0.25}}
        variants: {wide: {model: {hidden_dim: 2, batch_size: 2}}}
        grid: {model.horizon: [1, 2]}
    """)
    configs = [
        flatten_settings(config)
        for config in load_suite_arguments(
            "--model.batch_size", 3, "--config", tmp_path / "study.yaml"
        ).run_configs
    ]
    assert [
        (config["variant"], config["task"], config["model.horizon"], config["model.discount"])
        for config in configs
    ] == [
        ("wide-horizon=1", "cheetah-run", 1, 0.5),
        ("wide-horizon=2", "cheetah-run", 2, 0.5),
        ("wide-horizon=1", "pong", 1, 0.25),
        ("wide-horizon=2", "pong", 2, 0.25),
    ]
    assert {(config["model.batch_size"], config["model.hidden_dim"]) for config in configs} == {(3, 2)}
    assert (configs[0]["model.learning_rate"], configs[2]["model.sigma"]) == (2e-4, 0.5)


def test_variants_are_filtered_by_name_or_method():
    def get_variant_names(*options):
        return [
            config["variant"]
            for config in load_suite_arguments(
                "--config=configs/ablations/atari_components.yaml", "--tasks=pong", *options
            ).run_configs
        ]

    assert get_variant_names("--methods=[spr]") == ["baseline", "baseline_bdm"]
    assert get_variant_names("--variants=[no_prediction]") == ["no_prediction"]


def test_suite_file_may_have_bom_crlf_and_uppercase_keys(tmp_path):
    text = "Methods: [SPR]\n\nTASKS: [Cheetah-Run]\nmodel:\n  learning_rate: 1e-4\n"
    (tmp_path / "windows.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    [config] = load_suite_arguments("--config", tmp_path / "windows.yaml").run_configs
    assert (config["method"], config["task"], resolve_config(config)["model"]["learning_rate"]) == (
        "spr",
        "cheetah-run",
        1e-4,
    )


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("grid.model.tau: [0.3, 0.4]", {"sac-tau=0.3": 0.3, "sac-tau=0.4": 0.4}),
        ("grid.model: {tau: [3e-4, 1.0e-4]}", {"sac-tau=3e-4": 3e-4, "sac-tau=0.0001": 1e-4}),
        ("variants.a: {model.tau: 0.3}\nvariants.b.model.tau: 0.4", {"a": 0.3, "b": 0.4}),
        ("variants: {on: {model.tau: 0.3}, no: {model.tau: 0.4}}", {"on": 0.3, "no": 0.4}),
        ("variants: {v1: {model.tau: 0.3}, v1.1: {model.tau: 0.4}}", {"v1": 0.3, "v1.1": 0.4}),
        ("only.mujoco/SAC: {model.tau: 0.3}\nonly.mbpo.model.tau: 0.4", {"sac": 0.3}),
    ],
)
def test_dotted_keys_and_names_are_applied(text, expected, load_text):
    suite = load_text(BASE_SUITE + text)
    assert (
        dict(zip(get_names(suite), [config["model"]["tau"] for config in suite.run_configs], strict=True))
        == expected
    )


def test_grid_suffixes_follow_the_order_of_the_file(load_text):
    suite = load_text(
        BASE_SUITE + "grid: {model.tau: 0.5, logging.every: 7, model.discount: 0.9, evaluation.every: 8}"
    )
    assert get_names(suite) == ["sac-tau=0.5-logging.every=7-discount=0.9-evaluation.every=8"]


def test_suite_options_on_the_command_line_override_the_file(load_text):
    text = BASE_SUITE + "slurm: {partition: gpu, time: 5}\nvariants: {a: {model.tau: 0.1, steps: 400}, b: }"
    suite = load_text(
        text, "--seeds=[010,8]", "--workers=auto", "--slurm.time=1:30:00", "--variants.a.steps=600"
    )
    assert (suite.seeds, suite.workers) == ([10, 8], "auto")
    assert suite.slurm == {"partition": "gpu", "time": "1:30:00"}
    assert (get_names(suite), suite.run_configs[0]["steps"], suite.run_configs[0]["model"]) == (
        ["a", "b"],
        600,
        {"tau": 0.1},
    )


def test_slurm_true_keeps_earlier_slurm_options(load_text):
    text = BASE_SUITE + "slurm.partition: gpu"
    assert load_text(text, "--slurm=true").slurm == {"partition": "gpu"}
    assert load_text(text, "--slurm.time=5", "--slurm=true").slurm == {"partition": "gpu", "time": 5}
    assert load_text(text, "--slurm=false").slurm is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seeds: [1, 2]\nseed: 3", "'seeds' is set twice"),
        ("steps: 400\nSteps: 600", "'steps' is set twice"),
        ("model.tau: 0.1\nmodel: {tau: 0.2}", "'model.tau' is set twice"),
        ("grid: {model.tau: [0.1], model: {tau: [0.2]}}", "'model.tau' is set twice"),
        ("variants: {a: {steps: 400}}\nvariants.a.steps: 600", "'steps' is set twice in variants.a"),
        ("only: {sac: {steps: 400}, SAC: {steps: 600}}", "'only.SAC' is set twice"),
        ("variants: {a: {task: hopper}}", "variants.a cannot set 'task'"),
        ("variants: {a: {method: mbpo}}", "methods lists sac"),
        ("variants: {MBPO: {model.tau: 0.1}}", "another method's name"),
        ("variants: {a: {model.tau: 0.1}, A: {model.tau: 0.2}}", "the same name"),
        ("variants: {a: , b: {model.tau: 0.005}}", "'a' and 'b' have identical settings"),
        ("variants: {a: {steps: 400}, b: {steps: 600}}\ngrid.steps: [800]", "identical settings"),
        ("grid.model.tau: [1, 1.0]", "identical settings"),
        ("out: [a]", "out must be the path"),
        ("slurm:", "slurm must be true, false or a mapping"),
        ("print_config: true", "Unknown option"),
    ],
)
def test_ambiguous_or_ineffective_key_is_rejected(text, message, load_text):
    with pytest.raises(UserError, match=message):
        validate_configs(load_text(BASE_SUITE + text).run_configs)


def test_variants_must_differ_on_at_least_one_task(load_text):
    text = "tasks: [pendulum, hopper]\nmethods: sac\nvariants: {default: , short: {steps: 100_000}}"
    assert (
        len(validate_configs(load_text(text).run_configs)) == 4
    )  # 100,000 steps is the default of hopper only
    with pytest.raises(UserError, match="'default' and 'short' have identical settings"):
        validate_configs(load_text(text, "--steps=8000").run_configs)


def test_run_config_with_duplicate_option_is_rejected(tmp_path):
    (tmp_path / "run.yaml").write_text("model: {tau: 0.1}\nmodel.tau: 0.2")
    with pytest.raises(UserError, match=r"'model\.tau' is set twice"):
        read_settings(tmp_path / "run.yaml")


class OptionsEnv(PendulumEnv):
    def __init__(self, **options):
        super().__init__()
        self.options = options


def test_gymnasium_string_options_are_not_reparsed(load_text, monkeypatch):
    monkeypatch.setitem(gym.registry, "Options-v0", EnvSpec("Options-v0", OptionsEnv))
    options = """{mode: off, version: "1.10", color: "#f00", ids: ["1"], rate: 1e-3}"""
    [run] = validate_configs(
        load_text(f"{{tasks: Options-v0, methods: sac, env.options: {options}}}").run_configs
    )
    expected = {"mode": "off", "version": "1.10", "color": "#f00", "ids": ["1"], "rate": 0.001}
    assert run.settings["env"]["options"] == expected
    assert RunCLI(run.settings).datamodule.task.make_env(training=True).unwrapped.options == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--agent modules.Rainbow", "rainbow"),
        ("--agent modules.PlayVirtualRainbow", "playvirtual"),
        ("--agent modules.SPRRainbow", "modules.SPRRainbow"),
        ("--agent package:Class", "package.Class"),
        ("--agent modules.Rainbow --method playvirtual", "modules.Rainbow"),
        ("--agent modules.Rainbow --method der", "der"),
        ("--agent package.Class --method der", "package.Class-der"),
    ],
)
def test_agent_override_changes_the_run_name(options, expected):
    command = parse_command_line(["--task=pong", *options.split()])
    settings = apply_presets(command.options)
    assert [settings["variant"] or settings["method"]] == get_names(load_suite(command)) == [expected]
    assert settings["agent"] == command.options["agent"] and apply_presets(settings) == settings


def test_variant_and_grid_names_start_with_the_custom_agent(load_text):
    text = "{tasks: pong, agent: package.Class, variants: {playvirtual: }, grid.model.horizon: [2]}"
    assert get_names(load_text(text)) == ["package.Class-horizon=2"]


def test_a_custom_agent_trains_under_its_import_path(tmp_path):
    options = "--task=pendulum --method=sac --agent=modules.algorithms.state_sac.StateSAC"
    options += " --steps=12 --data.warmup=10"
    options += " --model.hidden_dim=8 --evaluation.episodes=1 --evaluation.every=null --logging.wandb=false"
    assert train.main([*options.split(), f"--out={tmp_path}"]) == 0
    result = json.loads(
        (tmp_path / "modules.algorithms.state_sac.StateSAC-sac/pendulum/seed1/result.json").read_text()
    )
    assert (result["variant"], result["updates"]) == ("modules.algorithms.state_sac.StateSAC-sac", 2)


@pytest.mark.parametrize(
    ("agent", "variant", "expected"),
    [
        ("modules.PlayVirtualRainbow", None, None),
        ("modules.PlayVirtualRainbow", "spr", "playvirtual-spr"),
        ("modules.Rainbow", None, "modules.Rainbow"),
        ("modules.Rainbow", "baseline", "baseline"),
    ],
)
def test_a_stored_run_is_not_read_under_another_methods_name(agent, variant, expected, tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(dump_yaml({"method": "playvirtual", "task": "pong", "agent": agent, "variant": variant}))
    assert (
        read_stored_config(path)["variant"] == apply_presets(read_stored_config(path))["variant"] == expected
    )


def test_suite_size_is_limited(load_text):
    options = {"tasks": "pendulum", "methods": "sac", "seeds": list(range(MAX_RUNS))}
    assert len(load_suite(CommandLine([], options, set())).seeds) == MAX_RUNS
    with pytest.raises(UserError, match="limit of 100,000 runs"):
        load_suite(CommandLine([], options | {"methods": ["sac", "mbpo"]}, set()))
    with pytest.raises(UserError, match="limit of 10,000 combinations"):
        load_text(BASE_SUITE + "".join(f"grid.model.option{index}: [1, 2]\n" for index in range(60)))


def test_all_omits_the_methods_that_need_demonstrations():
    suite = load_suite_arguments("--task=pendulum", "--methods=all")
    methods = {config["method"] for config in suite.run_configs}
    assert {"sac", "bmpo", "xqc"} <= methods and methods.isdisjoint({"cat", "gail"})
