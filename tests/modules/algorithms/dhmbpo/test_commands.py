"""A smoke run of each preset, from the command line to its saved policy."""

import csv
import json

import pytest

from benchmarks import evaluate, train
from tests.helpers.suites import load_suite_arguments


@pytest.mark.parametrize(
    ("options", "directions"),
    [
        ("--methods dhmbpo --tasks hopper --model.distribution.backward_horizon 2", ("forward", "backward")),
        ("--methods dhmbpo_small --tasks pendulum --trainer.precision 64-true", ("forward",)),
    ],
)
def test_smoke_run_logs_diagnostics_and_saves_its_policy(options, directions, tmp_path, capsys):
    arguments = "--config=configs/smoke.yaml", "--logging.wandb=false", *options.split()
    [config] = load_suite_arguments(*arguments).run_configs
    (tmp_path / "run.json").write_text(json.dumps(config))
    assert train.main([f"--config={tmp_path}/run.json", f"--out={tmp_path}"]) == 0
    [run_directory] = tmp_path.glob("*/*/seed1")

    with (run_directory / "metrics.csv").open() as file:
        columns = {name for row in csv.DictReader(file) for name, value in row.items() if value}
    assert {name.removeprefix("error/") for name in columns if name.startswith("error/")} == set(directions)
    assert {"dtw_ratio", "loss/actor", "validation_nll/forward_model"} <= columns

    evaluate.main([str(run_directory)])
    score = json.loads((run_directory / "result.json").read_text())["score"]
    assert f"Scored {score:.4f} " in capsys.readouterr().out
