"""A smoke run of the preset, from the command line to its saved policy."""

import csv
import json

import pytest

from benchmarks import evaluate, train
from benchmarks.config.presets import apply_presets
from datamodules import AtariTask
from tests.helpers.suites import load_suite_arguments


def test_preset_selects_the_authors_frames():
    spec = AtariTask("pong", **apply_presets({"method": "simple", "task": "pong"})["env"]).get_spec()
    assert (spec.observation_shape, spec.frame_stack, spec.zero_padding) == ((12, 105, 80), 4, False)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--tasks breakout --env.max_steps 30",
        "--tasks tests.helpers.toys:Catch-v0 --env.image_size 20 --trainer.precision 64-true",
    ],
)
def test_smoke_run_logs_each_phase_and_saves_its_policy(options, tmp_path, capsys):
    arguments = "--config=configs/smoke.yaml", "--logging.wandb=false", "--methods=simple", *options.split()
    [config] = load_suite_arguments(*arguments).run_configs
    (tmp_path / "run.json").write_text(json.dumps(config))
    assert train.main([f"--config={tmp_path}/run.json", f"--out={tmp_path}"]) == 0
    [run_directory] = tmp_path.glob("*/*/seed1")

    with (run_directory / "metrics.csv").open() as file:
        columns = {name for row in csv.DictReader(file) for name, value in row.items() if value}
    assert {"loss/pixel", "loss/prior", "simulated/reward", "real/entropy"} <= columns

    evaluate.main([str(run_directory), "--trust"])
    score = json.loads((run_directory / "result.json").read_text())["score"]
    assert f"Scored {score:.4f} " in capsys.readouterr().out
