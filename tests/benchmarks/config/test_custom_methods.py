"""Users' preset files: precedence, suites, stored copies, reports and invalid files."""

from pathlib import Path

import pytest

from benchmarks.config.lightning_cli import resolve_config, validate_configs
from benchmarks.config.loading import read_settings
from benchmarks.config.presets import apply_presets, apply_smoke_sizes, merge_run_layers
from benchmarks.config.settings import merge_settings
from benchmarks.profiling.estimates import get_timing_key
from benchmarks.runs.directory import RunDirectory
from datamodules.runtime.errors import UserError
from tests.helpers.report_inputs import read_comparisons, write_run_from_settings
from tests.helpers.suites import load_suite_arguments


@pytest.fixture(autouse=True)
def use_temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(text_by_path):
    for path, text in text_by_path.items():
        Path(path).parent.mkdir(exist_ok=True, parents=True)
        Path(path).write_text(text)


def select_preset(method, task="pendulum", **options):
    return apply_presets({"method": method, "task": task} | options)


def get_name(settings):
    return settings["variant"] or settings["method"]


def test_each_file_overrides_everything_that_it_extends():
    write_files(
        {
            "common/base.yaml": "extends: MBPO\nmodel.tau: 0.1\n"
            "tasks.Pendulum.model: {tau: 0.2, discount: 0.5}",
            "study/ours.yaml": "extends: ../common/base.yaml\nmodel: {rollouts: 7, discount: 0.6}\n"
            "tasks: {hopper: {model.rollouts: 8}}",
        }
    )
    settings = select_preset("study/ours.yaml")
    changes = {"method": "ours", "model": {"tau": 0.2, "discount": 0.6, "rollouts": 7}}
    assert settings == merge_settings(select_preset("mbpo"), changes, {"preset": settings["preset"]})
    hopper_options = select_preset("study/ours.yaml", "hopper", model={"discount": 0.7})["model"]
    assert [hopper_options[key] for key in ("tau", "rollouts", "discount")] == [0.1, 8, 0.7]


def test_smoke_section_overrides_that_of_the_base_method():
    write_files({"ours.yaml": "{extends: mbpo, smoke.model.hidden_dim: 5}"})
    [suite_config] = load_suite_arguments("--smoke=true", "--tasks=hopper", "--methods=ours.yaml").run_configs
    run_config = apply_presets(merge_run_layers({"smoke": True, "method": "ours.yaml", "task": "hopper"}))
    for config in suite_config, run_config, apply_smoke_sizes(select_preset("ours.yaml")):
        assert (config["steps"], config["model"]["hidden_dim"], config["model"]["rollouts"]) == (120, 5, 200)


def test_method_without_a_base_gets_the_protocol_of_its_family_but_no_model_option():
    write_files({"ours.yaml": "agent: package.Ours"})
    settings = apply_smoke_sizes(select_preset("ours.yaml", "cheetah-run"))
    assert "model" not in settings and (settings["env"]["action_repeat"], get_name(settings)) == (4, "ours")


@pytest.mark.parametrize(
    "text", ["extends: mbpo", "{extends: sac, family: mujoco}", "{extends: sac, env.pixels: false}"]
)
def test_state_preset_gets_states_on_a_dmc_task(text):
    write_files({"ours.yaml": text})
    [config] = load_suite_arguments("--smoke=true", "--tasks=cheetah-run", "--methods=ours.yaml").run_configs
    settings = resolve_config(config)
    assert (settings["method"], settings["env"]["pixels"], settings["steps"]) == ("ours", False, 120)


def test_another_agent_changes_the_name():
    write_files({"ours.yaml": "extends: sac"})
    assert get_name(select_preset("ours.yaml", agent="modules.StateSAC")) == "ours"
    assert get_name(select_preset("ours.yaml", agent="package.Other")) == "package.Other-ours"


def test_paths_in_a_file_are_relative_to_it():
    write_files({"study/ours.yaml": "extends: sac", "study/run.yaml": "{method: ours.yaml, task: pendulum}"})
    assert apply_presets(read_settings(Path("study/run.yaml")))["method"] == "ours"


def test_suite_combines_a_preset_with_variants_a_grid_and_selectors():
    write_files(
        {
            "study/Ours.yaml": "{extends: sac, model.tau: 0.1}",
            "study/other.yml": "{extends: sac, model.tau: 0.2}",
            "study/suite.yaml": """
                methods: [sac, Ours.yaml]
                tasks: pendulum
                variants: {small: {model.hidden_dim: 8}, third: {method: other.yml}}
                grid: {model.discount: [0.5]}
                only: {mujoco/ours: {steps: 500}, other.yml: {steps: 600}}
            """,
        }
    )
    configs = load_suite_arguments("--config=study/suite.yaml").run_configs
    assert [(get_name(config), config["steps"], config["model"].get("tau")) for config in configs] == [
        ("sac-small-discount=0.5", 4000, None),
        ("Ours-small-discount=0.5", 500, 0.1),
        ("third-discount=0.5", 600, 0.2),
    ]
    for spelling in "ours", "study/Ours.yaml":
        [config] = load_suite_arguments("--config=study/suite.yaml", f"--methods={spelling}").run_configs
        assert (config["method"], config["steps"]) == ("Ours", 500)


def test_stored_run_needs_no_file_and_editing_other_sections_keeps_its_identity():
    text = "{extends: sac, tasks: {'examples.tightrope:Tightrope-v0': {model.tau: 1e-5}}, smoke.steps: 90}"
    write_files({"ours.yaml": text})
    settings = resolve_config(select_preset("ours.yaml", "examples.tightrope:Tightrope-v0"))
    assert settings["model"]["tau"] == 1e-5
    run_directory = write_run_from_settings(Path("runs"), settings, 1)

    write_files({"ours.yaml": text.replace("90", "99")})
    run_directory.validate_and_merge_config(resolve_config(select_preset("ours.yaml", settings["task"])))
    write_files({"ours.yaml": text.replace("1e-5", "1e-4")})
    with pytest.raises(UserError, match=r"model\.tau: stored 1e-05, requested 0\.0001"):
        run_directory.validate_and_merge_config(resolve_config(select_preset("ours.yaml", settings["task"])))

    Path("ours.yaml").unlink()
    assert resolve_config(apply_presets(run_directory.read_config())) == settings
    assert apply_smoke_sizes(run_directory.read_config())["steps"] == 90
    [suite_config] = load_suite_arguments(f"--config={run_directory.config_path}").run_configs
    assert resolve_config(suite_config) == settings
    assert "preset" not in apply_presets(run_directory.read_config() | {"method": "sac"})


def test_stored_method_whose_name_has_become_builtin_is_renamed():
    settings = {"method": "pets", "variant": None, "task": "pendulum", "seed": 1}
    run_directory = RunDirectory(Path("seed1"))
    run_directory.path.mkdir()
    run_directory.write_config(settings | {"preset": [{"method": "pets", "extends": "sac"}]})
    settings = apply_presets(run_directory.read_config())
    assert (get_name(settings), settings["agent"]) == ("pets-custom", "modules.StateSAC")


def test_report_pools_task_sections_without_the_file_but_not_an_edited_value():
    text = "{extends: spr, tasks: {finger-spin: {model.horizon: 2}}}"

    def write_run(task, seed):
        write_run_from_settings(
            Path("runs"), resolve_config(select_preset("ours.yaml", task, seed=seed), workers=None), 1
        )

    write_files({"ours.yaml": text})
    for task in "cheetah-run", "finger-spin", "cartpole-swingup":
        write_run(task, seed=1)
    Path("ours.yaml").unlink()
    [comparison] = read_comparisons(Path("runs"))
    assert comparison.methods == list(comparison.aggregates) == ["ours"]

    write_files({"ours.yaml": text.replace("2", "3")})
    write_run("finger-spin", seed=2)
    [comparison] = read_comparisons(Path("runs"))
    assert comparison.methods == ["ours (model.horizon=3)", "ours (model.horizon=preset)"]


def test_timing_of_an_edited_preset_is_not_reused():
    keys = []
    for hidden_dim in 8, 8, 16:
        write_files({"ours.yaml": f"{{extends: sac, model.hidden_dim: {hidden_dim}}}"})
        keys.append(get_timing_key(select_preset("ours.yaml"), ""))
    assert keys[0] == keys[1] != keys[2] and keys[0]["method"] == "ours"


def test_preset_that_changes_nothing_duplicates_its_base():
    write_files({"ours.yaml": "extends: sac"})
    with pytest.raises(UserError, match="'sac' and 'ours' have identical settings"):
        validate_configs(load_suite_arguments("--tasks=pendulum", "--methods=[sac,ours.yaml]").run_configs)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must set agent .* or extends"),
        ("extend: sac", "Unknown key 'extend' in ours.yaml. Did you mean 'extends'"),
        ("base: sac", "Did you mean 'extends'"),
        ("method: sac", "Did you mean 'extends'"),
        ("{extends: sac, task: {hopper: {steps: 1}}}", "Did you mean 'tasks'"),
        ("{extends: sac, task: hopper}", "cannot set 'task'"),
        ("extends: mbpoo", "ours extends mbpoo. Unknown method 'mbpoo'. Did you mean 'mbpo'"),
        ("extends: [sac]", "extends in ours.yaml must be one name"),
        ("extends: der", "ours extends der. der does not run on mujoco tasks"),
        ("{agent: package.Ours, family: atari}", "ours does not run on mujoco tasks"),
        ("{agent: package.Ours, family: mujuco}", "Did you mean 'mujoco'"),
        ("extends: ./ours.yaml", "extends forms a cycle: ours.yaml → ours.yaml"),
        ("extends: cycle.yaml", "extends forms a cycle: ours.yaml → cycle.yaml → ours.yaml"),
        ("extends: missing.yaml", "Cannot read missing.yaml"),
        ("{extends: sac, seeds: [1]}", "ours.yaml cannot set 'seeds'"),
        ("{extends: sac, variant: mbpo}", "ours.yaml cannot set 'variant'"),
        ("{extends: sac, tasks: [hopper]}", "must map each task to its options"),
        ("{extends: sac, tasks: {hoper: {steps: 1}}}", "Did you mean 'hopper'"),
        ("{extends: sac, tasks: {hopper: {}, Hopper: {}}}", "'tasks.hopper' is set twice"),
        ("{extends: sac, tasks.hopper.agent: a.B}", "tasks.hopper of ours.yaml cannot set 'agent'"),
        ("{extends: sac, smoke: true}", "smoke in ours.yaml must be a mapping"),
        ("{extends: sac, model.tua: 1}", "option of ours on pendulum: 'model.tua'. Did you mean 'model.tau'"),
    ],
)
def test_invalid_preset_is_rejected(text, message):
    write_files({"ours.yaml": text, "cycle.yaml": "extends: ours.yaml"})
    with pytest.raises(UserError, match=message):
        resolve_config(select_preset("ours.yaml"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--methods=DrQ-eps.yaml", "has the name of the built-in method drq_eps"),
        ("--methods=Human.yaml", "'Human' is reserved"),
        ("--methods=dmc.yaml", "'dmc' is reserved"),
        ("--methods=hopper.yaml", "'hopper' is reserved"),
        ("--methods=a(b).yaml", "is not a valid method name"),
        ("--methods=[ours.yaml,other/OURS.yaml]", "ours.yaml and other/OURS.yaml both name the method"),
        ("--methods=ours", "Select a preset file by its path: ours.yaml"),
        ("--methods=ours.yaml --variants.mbpo.steps=500", "'mbpo' runs ours, but has another method's name"),
        ("--methods=ours.yaml --only.mujoco/ors.steps=500", "Did you mean 'ours'"),
        ("--preset=ours.yaml", "use --method FILE.yaml"),
    ],
)
def test_ambiguous_name_is_rejected(arguments, message):
    write_files({"ours.yaml": "extends: sac", "other/OURS.yaml": "extends: sac"})
    with pytest.raises(UserError, match=message):
        load_suite_arguments("--tasks=pendulum", *arguments.split())
