"""The commands, as real processes on the real simulators."""

import json
import os
import struct

import pytest
import torch

from benchmarks import run
from datamodules.runtime.errors import UserError
from tests.helpers.processes import (
    BREAKOUT,
    BREAKOUT_RUN,
    get_run_fingerprint,
    read_metrics,
    read_result,
    run_command,
    snapshot_directory,
    start_command,
)
from tests.helpers.wandb_server import wandb_server  # noqa: F401


def read_wandb_history(run_directory):
    """Return the history rows of the offline run in ``run_directory``, a LevelDB log of protocol buffers."""
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = run_directory.glob("wandb/offline-run-*/run-*.wandb")
    content, history, message = path.read_bytes(), [], b""
    for offset in range(0, len(content), 32768):
        block = content[offset : offset + 32768][7 * (offset == 0) :]
        while len(block) >= 7:
            _, length, record_type = struct.unpack_from("<IHB", block)
            message, block = message + block[7 : 7 + length], block[7 + length :]
            if record_type in (1, 4):  # a FULL record, or the LAST fragment of one
                items, message = Record.FromString(message).history.item, b""
                history.append(
                    {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
                )
    return [row for row in history if row]


@pytest.mark.usefixtures("wandb_server")
def test_suite_writes_results_logs_to_wandb_and_skips_finished_runs(tmp_path):
    output_directory = tmp_path / "out"
    logged_out_environment = {
        key: value for key, value in os.environ.items() if key not in ("WANDB_MODE", "WANDB_API_KEY")
    }
    suite = [
        "--config=configs/smoke.yaml",
        "--seeds=[1,2]",
        "--workers=2",
        "--env={shadows: false, image_size: 32}",
        "--model.crop_size=28",
        "--out",
        output_directory,
    ]
    output = run_command("run", *suite, env=logged_out_environment | {"HOME": str(tmp_path)})

    first_run, second_run = (
        output_directory / "playvirtual/cartpole-swingup" / seed for seed in ("seed1", "seed2")
    )
    result = read_result(first_run)
    assert {"config.yaml", "metrics.csv", "result.json", "policy.pt"} < {
        path.name for path in first_run.iterdir()
    }
    assert [result[key] for key in ("status", "env_steps", "updates", "resumed_from")] == [
        "finished",
        240,
        10,
        [],
    ]
    assert result["evaluations"] == [{"env_steps": 240, "returns": [result["score"]]}]
    phases = result["seconds"]
    assert phases.keys() >= {"start-up", "updates", "sampling", "acting", "rendering", "evaluation"}
    assert result["weights_sha256"] != read_result(second_run)["weights_sha256"]
    assert f"{(result['score'] + read_result(second_run)['score']) / 2:.1f} ±" in output
    assert "actor.mlp.0.weight" in torch.load(first_run / "policy.pt", weights_only=True)["weights"]

    assert [int(row["env_steps"]) for row in read_metrics(first_run)] == list(range(40, 241, 40))
    for name in ("loss/cycle", "lambda/cycle", "latent_std", "alpha", "eval/return"):
        mirrored = {
            row["trainer/global_step"]: row[name] for row in read_wandb_history(first_run) if name in row
        }
        assert (
            mirrored
            == {int(row["env_steps"]): float(row[name]) for row in read_metrics(first_run) if row[name]}
            != {}
        )

    assert "cartpole-swingup" in (output_directory / "report/report.html").read_text()
    [table] = output_directory.glob("report/wandb/offline-run-*/files/media/table/summary*.json")
    assert json.loads(table.read_text())["data"][0][:3] == ["dmc240", "playvirtual", "median"]
    evaluate_output = run_command("evaluate", first_run, "--video", tmp_path / "first.mp4")
    assert (
        f"Scored {result['score']:.4f}" in evaluate_output and (tmp_path / "first.mp4").stat().st_size > 5000
    )

    expected_snapshot = snapshot_directory(output_directory / "playvirtual")
    assert "2 of 2 runs" in run_command("run", *suite)
    with pytest.raises(UserError, match="batch_size: stored 8, requested 9"):
        run.main([*map(str, suite), "--model.batch_size=9"])
    with pytest.raises(UserError, match="finished at 240 steps"):
        run.main([*map(str, suite), "--steps=480"])
    assert snapshot_directory(output_directory / "playvirtual") == expected_snapshot

    run_command(
        "train", "--config", first_run / "config.yaml", "--out", tmp_path / "repeat", "--logging.wandb=false"
    )
    assert get_run_fingerprint(
        tmp_path / "repeat" / first_run.relative_to(output_directory)
    ) == get_run_fingerprint(first_run)


def test_failed_run_is_reported_and_other_runs_continue(tmp_path):
    output = run_command(
        "run",
        *BREAKOUT,
        "--steps=70",
        "--grid.model.prediction_weight=[.inf,1]",
        "--out",
        tmp_path,
        expected_exit_code=1,
    )
    assert "failed: Not finite at environment step 60" in output
    assert [read_result(run_directory)["status"] for run_directory in sorted(tmp_path.glob("*/*/seed1"))] == [
        "finished",
        "failed",
    ]


@pytest.mark.slow
def test_concurrent_launchers_train_a_run_once(tmp_path):
    launchers = [start_command("run", *BREAKOUT, "--out", tmp_path) for _ in range(2)]
    outputs = [launcher.communicate()[0] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0, 0]
    assert "".join(outputs).count("another process is training it") == 1
    assert all(
        f"{BREAKOUT_RUN}: scored {read_result(tmp_path / BREAKOUT_RUN)['score']:.1f}" in output
        for output in outputs
    )
    assert (tmp_path / BREAKOUT_RUN / "train.log").read_text().count(" scored ") == 1


def test_speed_times_a_peer_and_provides_dry_run_estimates(tmp_path, capsys):
    requests = tmp_path / "requests"
    peers = json.dumps({"spr/breakout": f"sh -c 'echo ready; exec tee {requests}'"})
    output = run_command(
        "speed", *BREAKOUT, "--seconds=0.05", "--rounds=2", "--peers", peers, "--out", tmp_path / "speed.json"
    )
    measurements = json.loads((tmp_path / "speed.json").read_text())["spr/breakout"]
    assert (
        len(measurements["rounds"])
        == len(measurements["peer_rounds"])
        == len(requests.read_text().split()) - 1
        == 2
    )
    assert f"{measurements['peer_seconds'] / measurements['seconds']:.2f}×" in output
    assert measurements["flop"] > 1e6 and f"{measurements['matrix_share']:.0%}" in output
    assert (measurements["host_syncs_per_step"], measurements["kernels"] > 100) == (1, True)
    assert 0 < measurements["eager_ops_per_step"] <= 20

    dry_run = ["--steps=1_000_060", "--dry_run", f"--speed={tmp_path}/speed.json", f"--out={tmp_path}/out"]
    assert run.main([*BREAKOUT, *dry_run]) == 0
    estimated_hours = float(capsys.readouterr().out.splitlines()[1].split()[-2])
    assert estimated_hours == pytest.approx(
        (2 * measurements["seconds"] + measurements["step_seconds"]) / 0.0036, rel=0.02
    )
