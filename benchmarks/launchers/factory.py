"""Selects the launcher of a suite."""

from benchmarks.config.suite import Suite
from benchmarks.launchers.local import LocalLauncher
from benchmarks.launchers.protocol import Launcher
from benchmarks.launchers.slurm import SlurmLauncher


def make_launcher(suite: Suite) -> Launcher:
    """Return a Slurm launcher if ``suite`` has Slurm options, and a local launcher otherwise."""
    if suite.slurm is None:
        return LocalLauncher(suite.workers)
    return SlurmLauncher(suite.slurm, suite.output_directory)
