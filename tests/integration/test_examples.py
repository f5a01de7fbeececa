"""The examples, and the package as it is installed outside a clone."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.helpers.installation import get_command_output, get_isolated_variables, install_package
from tests.helpers.processes import read_metrics, read_result, run_command

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("steps", "min_score"), [(220, -2000), pytest.param(3000, -300, marks=pytest.mark.slow)]
)
def test_training_from_python(steps, min_score):
    output = get_command_output(sys.executable, "-m", "examples.train_from_python", str(steps))
    updates, score = re.search(r"After (\d+) updates, the policy scores (\S+)\.", output).groups()
    assert int(updates) == 10 * (steps - 200) and float(score) > min_score


@pytest.mark.slow
def test_custom_environment_is_learned_and_its_model_errors_are_reported(tmp_path):
    run_command(
        "run",
        "--config=examples/tightrope.yaml",
        "--methods=mbpo",
        "--logging.wandb=false",
        f"--out={tmp_path}",
    )
    result = read_result(tmp_path / "mbpo/examples.tightrope-Tightrope-v0/seed1")
    assert max(result["evaluations"][0]["returns"]) < 100 and result["score"] > 90
    assert list(tmp_path.glob("report/figures/*-model-errors.pdf"))


@pytest.mark.slow
def test_custom_objective_is_compared_with_playvirtual(tmp_path):
    suite = [
        "--config=examples/cpc.yaml",
        "--config=configs/smoke.yaml",
        "--tasks=tests.helpers.toys:Catch-v0",
    ]
    run_command("run", *suite, "--logging.wandb=false", f"--out={tmp_path}")
    [cpc_row], [playvirtual_row] = (
        read_metrics(next(tmp_path.glob(f"{name}/*/seed1")))[-1:] for name in ("cpc", "playvirtual")
    )
    assert (
        float(cpc_row["loss/cpc"]) > 0
        and "loss/prediction" not in cpc_row
        and "loss/cycle" in playvirtual_row
    )
    [pairs] = tmp_path.glob("report/tables/*pairs.md")
    assert "cpc" in pairs.read_text() and "playvirtual" in pairs.read_text()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_works_outside_the_clone(source, tmp_path):
    environment = install_package(source, tmp_path)
    process_options = {"cwd": environment, "env": get_isolated_variables(environment)}
    suite = [
        "--config",
        "configs/quickstart.yaml",
        "--steps=1040",
        "--evaluation.episodes=1",
        "--logging.wandb=false",
    ]
    assert "seed1: scored" in get_command_output(
        environment / "bin/roundtrip", "run", *suite, **process_options
    )
    assert "1 of 1 runs" in get_command_output(
        environment / "bin/python", "-m", "benchmarks.run", *suite, "--dry_run", **process_options
    )
    assert (
        read_result(environment / "runs/quickstart/playvirtual/finger-spin/seed1")["versions"]["commit"]
        is None
    )
    assert (environment / "runs/quickstart/report/report.html").exists()


# Like the script of an editable install, it finds `benchmarks` with no entry for the clone on sys.path.
EDITABLE_SCRIPT = f"""
import sys
sys.path.append({str(ROOT)!r})
from benchmarks.console import main
sys.path.pop()
main()
"""


def run_editable_script(working_directory, *arguments):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return get_command_output(
        sys.executable, "-P", "-c", EDITABLE_SCRIPT, *arguments, cwd=working_directory, env=environment
    )


def test_the_working_directory_supplies_user_modules_and_shadows_no_package(tmp_path):
    for name in ("callbacks", "modules", "datamodules"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name}.py was executed')")
    (tmp_path / "custom.py").write_text("from modules import StateSAC\nclass CustomSAC(StateSAC): ...")
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/study.yaml").write_text("{tasks: pendulum, methods: sac, agent: custom.CustomSAC}")
    output = run_editable_script(tmp_path, "run", "--config=configs/study.yaml", "--dry_run")
    assert "\ncustom.CustomSAC-sac/pendulum/seed1" in output


def test_report_imports_nothing_from_the_working_directory(tmp_path):
    shutil.copytree(ROOT / "tests/fixtures/format1/finished/slbo", tmp_path / "slbo")
    for name in ("callbacks", "bottleneck", "numexpr", "pyarrow"):  # pandas tries to import the last three
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name}.py was executed')")
    assert "The report is" in run_editable_script(tmp_path, "report", ".")
