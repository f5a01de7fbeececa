"""Environment variables for child processes."""

import os
import sys


def get_import_path_variables() -> dict[str, str]:
    """Return the variables with which a child interpreter imports the same modules as this process.

    ``PYTHONSAFEPATH`` keeps the child from prepending its working directory to ``sys.path``.
    """
    return {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
