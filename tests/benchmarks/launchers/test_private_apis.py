"""The private and undocumented parts of submitit that the Slurm launcher uses. No Slurm is needed."""

import shlex
import sys

import pytest
from submitit.core.utils import CommandFunction, FailedJobError
from submitit.slurm.slurm import _make_sbatch_string

from benchmarks.launchers.jobs import Run
from benchmarks.launchers.slurm import SlurmLauncher
from benchmarks.launchers.slurm_job import REQUEUE_IF_STOPPED
from benchmarks.runs.directory import RunDirectory


def test_make_sbatch_string_accepts_the_resolved_parameters(tmp_path):
    launcher = SlurmLauncher({"partition": "gpu", "time": 30}, tmp_path)
    script = _make_sbatch_string("true", launcher.log_directory, **launcher.parameters)
    for expected in ("--partition=gpu", "--signal=USR2@120", "--requeue", REQUEUE_IF_STOPPED):
        assert expected in script


def test_log_path_matches_the_output_pattern_of_submitit(tmp_path):
    launcher, run = SlurmLauncher({}, tmp_path), Run({}, RunDirectory(tmp_path))
    run.run_directory.slurm_job_path.write_text("12_3")
    script = _make_sbatch_string("true", launcher.log_directory, map_count=4, **launcher.parameters)
    assert f"--output={shlex.quote(str(launcher.get_log_path(run)))}" in script.replace("%A_%a", "12_3")


def test_failed_submission_command_raises_failed_job_error():
    with pytest.raises(FailedJobError):
        CommandFunction([sys.executable, "-c", "raise SystemExit(1)"], verbose=False)()
