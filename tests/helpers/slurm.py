"""A real one-node Slurm cluster on loopback, from Debian's slurm-wlm and munge. It needs root."""

import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

SLURM_CONFIG_TEMPLATE = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthInfo=socket={slurm_directory}/munge.socket,cred_expire=10
StateSaveLocation={slurm_directory}/state
SlurmdSpoolDir={slurm_directory}/spool
SlurmctldPidFile={slurm_directory}/slurmctld.pid
SlurmdPidFile={slurm_directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=4000
PartitionName=main Nodes=ALL Default=YES State=UP PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
PartitionName=paused Nodes=ALL State=DOWN
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def slurm_cluster(monkeypatch):
    if os.geteuid() or not (shutil.which("slurmctld") and shutil.which("munged")):
        pytest.skip("needs root, slurm-wlm and munge")
    with ExitStack() as cleanup:
        slurm_directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        host, ports = socket.gethostname().partition(".")[0], [find_free_port(), find_free_port()]
        (slurm_directory / "slurm.conf").write_text(
            SLURM_CONFIG_TEMPLATE.format(host=host, ports=ports, slurm_directory=slurm_directory)
        )
        (slurm_directory / "munge.key").write_bytes(os.urandom(128))
        monkeypatch.setenv("SLURM_CONF", str(slurm_directory / "slurm.conf"))
        file_options = [
            f"--{name}-file={slurm_directory}/munge.{name}" for name in ("key", "pid", "log", "seed")
        ]
        for daemon in (
            ["munged", "-F", "-f", f"--socket={slurm_directory}/munge.socket", *file_options],
            ["slurmctld", "-D"],
            ["slurmd", "-D"],
        ):
            cleanup.callback(cleanup.enter_context(subprocess.Popen(daemon)).terminate)
            time.sleep(2)
        cleanup.callback(subprocess.run, ["scancel", "--me"])
        yield


def run_slurm_command(*arguments):
    return subprocess.run(arguments, check=True, capture_output=True, text=True).stdout
