"""SLAC's training: resuming, learning, and a run from the command line."""

import csv
import json

import pytest
import torch
from lightning import Callback

from benchmarks import evaluate, train
from callbacks import Checkpoints
from datamodules import ReplayDataModule, get_datamodule
from modules.algorithms.slac import SLAC
from tests.helpers.memory_task import MemoryTask, compute_memory_score
from tests.helpers.slac_agents import make_small_slac
from tests.helpers.toys import ToyTask, fit_agent


class BatchRecorder(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_end(self, trainer, agent, outputs, step, _):
        if outputs:
            self.batches.append((get_datamodule(trainer).env_steps, bool(step.phase), dict(outputs)))


def test_resume_is_exact_in_pretraining_and_in_mid_episode(tmp_path):
    def train_in_parts(*max_steps):
        recorder = BatchRecorder()
        for index, max_step_count in enumerate(max_steps):
            torch.manual_seed(index)
            data = ReplayDataModule(ToyTask("reach"), 22, warmup=12)
            agent = make_small_slac(data.spec)
            options = {
                "default_root_dir": tmp_path,
                "enable_checkpointing": True,
                "max_steps": max_step_count,
            }
            checkpoint = tmp_path / "checkpoint.ckpt" if index else None
            fit_agent(agent, data, recorder, Checkpoints(), ckpt_path=checkpoint, **options)
            yield len(recorder.batches), recorder.batches, agent.state_dict(), data.replay_buffer.state_dict()

    [expected] = train_in_parts(-1)
    in_pretraining, in_episode, actual = train_in_parts(3, 10, -1)
    assert (in_pretraining[0], in_episode[0]) == (3, 10)
    assert [batch[:2] for batch in actual[1]] == [(12, True)] * 6 + [(step, False) for step in range(13, 23)]
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_agent_uses_first_observation():
    """Only the reward loss teaches z² to retain the cue, which takes 500 to 1,000 updates of the model."""
    torch.manual_seed(1)
    data = ReplayDataModule(MemoryTask(image_size=16), 1000, warmup=300)
    sizes = {"filters": 4, "feature_dim": 32, "z1_dim": 4, "z2_dim": 16, "model_hidden_dim": 32}
    agent = SLAC(
        data.spec,
        batch_size=16,
        model_batch_size=16,
        sequence_length=6,
        pretraining_updates=800,
        model_learning_rate=1e-3,
        sac_learning_rate=3e-3,
        decoder_variance=1.0,
        hidden_dim=32,
        compile=False,
        **sizes,
    )
    fit_agent(agent, data)
    assert compute_memory_score(agent) > 3
    assert compute_memory_score(agent, clears_state=True) < 1


@pytest.mark.slow
def test_smoke_run_logs_metrics_and_saves_its_policy(tmp_path, capsys):
    options = "--config=configs/smoke.yaml --method=slac --task=cheetah-run --logging.wandb=false"
    assert train.main([*options.split(), "--env.shadows=false", f"--out={tmp_path}"]) == 0
    [run_directory] = tmp_path.glob("*/*/seed1")
    with (run_directory / "metrics.csv").open() as file:
        columns = {name for row in csv.DictReader(file) for name, value in row.items() if value}
    assert {"loss/reconstruction", "loss/kl", "loss/reward", "loss/critic", "loss/actor"} <= columns

    evaluate.main([str(run_directory / "policy.pt")])
    score = json.loads((run_directory / "result.json").read_text())["score"]
    assert f"Scored {score:.4f} " in capsys.readouterr().out
