"""Installs the package into a new virtual environment, as users do."""

import os
import shutil
import subprocess
import sys
import sysconfig

from tests.helpers.paths import REPOSITORY_ROOT


def get_command_output(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def install_package(source, directory):
    """Install from a ``wheel`` or from ``git`` into an environment in ``directory``. Return its path."""
    pip, environment = [sys.executable, "-m", "pip", "--quiet"], directory / "environment"
    package = f"git+file://{REPOSITORY_ROOT}"
    if source == "wheel":
        ignored_patterns = shutil.ignore_patterns(".*", "*.egg-info", "__pycache__")
        for name in "benchmarks", "callbacks", "configs", "datamodules", "modules":
            shutil.copytree(REPOSITORY_ROOT / name, directory / "source" / name, ignore=ignored_patterns)
        for name in "pyproject.toml", "README.md", "LICENSE":
            shutil.copy(REPOSITORY_ROOT / name, directory / "source")
        get_command_output(*pip, "wheel", "--no-deps", f"--wheel-dir={directory}", directory / "source")
        [package] = directory.glob("*.whl")
    get_command_output(sys.executable, "-m", "venv", "--without-pip", environment)
    get_command_output(*pip, f"--python={environment}/bin/python", "install", "--no-deps", package)
    # Reuse this environment's dependencies. A plain path entry does not activate an editable install.
    [site] = environment.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return environment


def get_isolated_variables(environment):
    """Return environment variables that select the commands of ``environment``, and hide the checkout."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return variables | {"PATH": f"{environment}/bin{os.pathsep}{os.environ['PATH']}"}
