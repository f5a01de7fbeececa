"""Runs whose ranks torchrun starts, or that span two nodes on loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch

from benchmarks.runs.directory import RunDirectory
from tests.helpers.processes import (
    kill_process_tree,
    read_metrics,
    read_result,
    snapshot_directory,
    start_command,
)
from tests.helpers.small_runs import PIXEL_RUN, SAC_SMALL_RUN, STATE_RUN, read_model_weights

pytestmark = pytest.mark.slow

FLOAT64 = ["--trainer.precision=64-true", "--trainer.strategy=auto"]
TIMEOUT_SECONDS = 600
# Without an objective, the agent has no BatchNorm, whose statistics depend on the shard.
RAINBOW_RUN = PIXEL_RUN._replace(options=f"{PIXEL_RUN.options} --model.horizon 0")


def get_loopback_variables():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    return os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}


def collect_processes(processes):
    """Return the exit codes of ``processes``, and their combined output."""
    try:
        output = "".join(process.communicate(timeout=TIMEOUT_SECONDS)[0] for process in processes)
    finally:
        for process in processes:
            if process.poll() is None:
                kill_process_tree(process)
    return [process.returncode for process in processes], output


def launch_with_torchrun(*arguments):
    variables = get_loopback_variables()
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={variables['MASTER_PORT']}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "benchmarks.train", *arguments]
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=variables,
        start_new_session=True,
    )
    [exit_code], output = collect_processes([process])
    return exit_code, output


def launch_on_two_nodes(*arguments, rank_zero_import_path=None):
    variables = get_loopback_variables()
    environments = [variables | {"NODE_RANK": node_rank} for node_rank in "01"]
    if rank_zero_import_path:
        environments[0]["PYTHONPATH"] = os.pathsep.join([str(rank_zero_import_path), *sys.path])
    return collect_processes(
        [start_command("train", *arguments, "--trainer.num_nodes=2", env=env) for env in environments]
    )


def assert_matches_one_process(run, output_directory, world_size=2):
    actual = run.get_directory(output_directory)
    expected = run.train_agent(output_directory / "one-process", *FLOAT64)
    torch.testing.assert_close(read_model_weights(actual), read_model_weights(expected), rtol=1e-9, atol=1e-9)
    assert (
        read_result(actual)["world_size"]
        == RunDirectory(actual).read_config()["trainer"]["devices"]
        == world_size
    )
    assert read_metrics(actual)[-1]["updates"] == read_metrics(expected)[-1]["updates"]


def test_torchrun_resumes_and_matches_one_process(tmp_path):
    arguments, run_directory = (
        [*STATE_RUN.get_arguments(tmp_path), *FLOAT64],
        STATE_RUN.get_directory(tmp_path),
    )
    exit_code, output = launch_with_torchrun(
        *arguments, "--trainer.max_steps=3", "--trainer.logger=CSVLogger"
    )
    assert (exit_code, output.count("Stopped at 23 steps")) == (0, 1), output
    assert [path.name for path in (run_directory / "lightning_logs").iterdir()] == ["version_0"]

    exit_code, output = launch_with_torchrun(
        f"--config={run_directory}/config.yaml", "--trainer.strategy=ddp"
    )
    assert exit_code == 0, output
    assert read_result(run_directory)["resumed_from"] == [23]
    assert_matches_one_process(STATE_RUN, tmp_path)

    exit_code, output = launch_with_torchrun(*arguments)
    assert (exit_code, output.count("has finished")) == (0, 2), output


def test_two_nodes_match_one_process(tmp_path):
    exit_codes, output = launch_on_two_nodes(*RAINBOW_RUN.get_arguments(tmp_path), *FLOAT64)
    assert (exit_codes, output.count("scored")) == ([0, 0], 1), output
    assert_matches_one_process(RAINBOW_RUN, tmp_path)


def test_two_nodes_start_their_own_local_ranks(tmp_path):
    exit_codes, output = launch_on_two_nodes(
        *SAC_SMALL_RUN.get_arguments(tmp_path), *FLOAT64, "--trainer.devices=2"
    )
    assert exit_codes == [0, 0], output
    assert_matches_one_process(SAC_SMALL_RUN, tmp_path, world_size=4)


def test_every_node_exits_if_the_run_is_locked_or_invalid(tmp_path):
    arguments, run_directory = SAC_SMALL_RUN.get_arguments(tmp_path), SAC_SMALL_RUN.get_directory(tmp_path)
    with RunDirectory(run_directory).make_lock():
        exit_codes, output = launch_on_two_nodes(*arguments)
    assert (exit_codes, output.count("Another process is training")) == ([75, 75], 2), output

    SAC_SMALL_RUN.train_agent(tmp_path, "--trainer.max_steps=1")
    files = snapshot_directory(run_directory)
    exit_codes, output = launch_on_two_nodes(*arguments)
    assert (exit_codes, output.count("A run keeps its world size")) == ([2, 2], 2), output
    assert snapshot_directory(run_directory) == files


def test_rank_zero_exits_if_another_node_cannot_start(tmp_path):
    (tmp_path / "only_on_node_zero.py").write_text(
        "from lightning import Callback\nclass Monitor(Callback): ..."
    )
    arguments = [*SAC_SMALL_RUN.get_arguments(tmp_path), "--trainer.callbacks+=only_on_node_zero.Monitor"]
    exit_codes, output = launch_on_two_nodes(*arguments, rank_zero_import_path=tmp_path)
    assert exit_codes == [1, 2] and "Process 1 cannot start" in output, output
    assert not (SAC_SMALL_RUN.get_directory(tmp_path) / "config.yaml").exists()
