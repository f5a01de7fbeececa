"""The process-wide settings that the training command applies."""

import os
import shlex

from benchmarks import train
from benchmarks.runs import fitting
from tests.helpers.processes import SMALL_SAC, get_run_fingerprint, run_command

SMALL_DMC = shlex.split(
    "--method sac --task cartpole-swingup --steps 120 --data.warmup 100 --model.batch_size 4 "
    "--model.hidden_dim 256 --env.action_repeat 20 --env.image_size 32 --model.crop_size 28 "
    "--env.shadows false --evaluation.episodes 1 --evaluation.every null --logging.wandb false --threads 1"
)


def test_threads_option_overrides_omp_num_threads_during_initialization(tmp_path):
    """Orthogonal initialization uses a QR decomposition, whose result depends on the thread count."""
    assert train.main([*SMALL_DMC, f"--out={tmp_path}/1"]) == 0  # this process has one thread
    run_command("train", *SMALL_DMC, f"--out={tmp_path}/2", env=os.environ | {"OMP_NUM_THREADS": "2"})
    expected, actual = map(get_run_fingerprint, sorted(tmp_path.glob("*/*/*/seed1")))
    assert actual == expected


def test_cpu_run_disables_malloc_trim(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(fitting, "disable_malloc_trim", lambda: calls.append("disable_malloc_trim"))
    assert train.main([*SMALL_SAC, f"--out={tmp_path}"]) == 0
    assert len(calls) == 1
