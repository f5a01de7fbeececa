"""scripts/gpu-check on a CPU."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    ("options", "timing_count"),
    [(["--cases=[sac/hopper]", "--runs=[2]"], 4), ([], 20)],
)
@pytest.mark.slow
def test_gpu_check_writes_a_row_for_every_step(options, timing_count, tmp_path):
    table_path, environment = tmp_path / "table.md", os.environ | {"PYTHON": sys.executable}
    subprocess.run(["scripts/gpu-check", f"--out={table_path}", *options], env=environment, check=True)
    rows = [line.strip("| ").split(" | ") for line in table_path.read_text().splitlines()[2:]]
    results = {name: result for name, result, _ in rows}
    assert {status for *_, status in rows} == {"ok"}
    assert "skipped" in results["gpu tests"] and "ms a step" in results["rendering"]
    milliseconds = [float(result.split()[0]) for result in results.values() if "ms an update" in result]
    assert len(milliseconds) == timing_count and min(milliseconds) > 0
