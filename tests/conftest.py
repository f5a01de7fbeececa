import os

import pytest

# It resets logging on import. After dm_control's import, that would close the stream that pytest captures.
import submitit  # noqa: F401
import torch

pytest_plugins = ["tests.helpers.slurm"]

# Tests run in parallel, so each test and its subprocesses use one thread.
os.environ |= {
    "OMP_NUM_THREADS": "1",
    "LP_NUM_THREADS": "0",
    "ORT_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}
torch.set_num_threads(1)


def pytest_configure(config):
    if not config.option.markexpr.startswith("gpu"):  # the other tests expect a CPU's determinism
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(autouse=True)
def seed_torch():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA, and -m gpu")
