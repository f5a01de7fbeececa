"""The seed determines a run, independently of evaluation, checkpoints and resumes."""

import csv
import signal
from functools import partial

import pytest
import torch
from lightning import Callback

from benchmarks.runs.provenance import compute_weights_sha256
from callbacks import Checkpoints, Evaluation, Metrics, MetricsFile
from datamodules import AtariTask, DMCTask, MuJoCoTask, ReplayDataModule, get_datamodule
from datamodules.replay.samplers import Sampler
from datamodules.runtime.errors import UserError
from tests.helpers.toys import ReachEnv, ToyTask, fit_agent, make_small_playvirtual, make_small_state_agent

# Each run crosses an episode boundary and wraps around its replay buffer.
CASES = {
    "dmc": (lambda: DMCTask("reacher-easy", action_repeat=20, image_size=20, shadows=False), 1600, 400, {}),
    "atari": (lambda: AtariTask("breakout", max_steps=45), 80, 20, {"strides": (8, 2), "batch_size": 4}),
    "toy": (lambda: ToyTask("catch"), 80, 20, {"target_period": 7}),
    "sac": (lambda: MuJoCoTask("hopper"), 80, 20, {}),
    "mbpo": (lambda: MuJoCoTask("walker2d"), 80, 20, {"epoch_length": 10, "refit_period": 5}),
    "bmpo": (
        lambda: MuJoCoTask("hopper"),
        80,
        20,
        {"epoch_length": 10, "refit_period": 5, "backward_length": (0, 5, 1, 3), "backward_loss": "gan"},
    ),
    "pets": (lambda: ToyTask("steer"), 80, 20, {"refit_period": 25}),
    "slbo": (lambda: ToyTask("steer"), 80, 20, {"stage_length": 25, "model_updates": 5, "policy_updates": 2}),
}
SLOW_CASES = ("toy", "mbpo")
"""The "atari" and "bmpo" cases train the same classes or their subclasses."""


class InterruptCallback(Callback):
    def __init__(self, env_steps):
        self.env_steps = env_steps

    def on_train_batch_end(self, trainer, *_):
        if get_datamodule(trainer).env_steps == self.env_steps:
            signal.raise_signal(signal.SIGINT)


def train_case(
    case,
    run_directory,
    seed=1,
    evaluation_count=1,
    stop_fraction=None,
    resume=False,
    budget_fraction=1.0,
    keep=False,
):
    make_task, steps, warmup, settings = CASES[case]
    torch.manual_seed(seed + 1000 * resume)  # a resumed run must not depend on the global RNG
    datamodule = ReplayDataModule(make_task(), int(steps * budget_fraction), seed, warmup, capacity=64)
    make_agent = make_small_playvirtual if datamodule.spec.pixels else partial(make_small_state_agent, case)
    agent = make_agent(datamodule.spec, **settings)
    evaluation = Evaluation(2, every=steps // evaluation_count)
    callbacks = [
        InterruptCallback(stop_fraction and steps * stop_fraction),
        evaluation,
        Metrics(steps // 5),
        Checkpoints(keep=keep),
    ]
    logger = MetricsFile(run_directory / "metrics.csv")
    checkpoint_path = run_directory / "checkpoint.ckpt" if resume else None
    fit_agent(
        agent,
        datamodule,
        *callbacks,
        ckpt_path=checkpoint_path,
        default_root_dir=run_directory,
        enable_checkpointing=True,
        logger=logger,
    )
    with logger.path.open() as file:
        rows = [row | {"wall_seconds": None} for row in csv.DictReader(file)]
    return {
        "weights": compute_weights_sha256(agent),
        "updates": agent.updates,
        "evaluations": evaluation.history,
        "rows": rows,
    }


@pytest.fixture(scope="module")
def toy_reference(tmp_path_factory):
    return train_case("toy", tmp_path_factory.mktemp("reference"))


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.slow] * (case in SLOW_CASES)) for case in CASES]
)
def test_run_is_independent_of_evaluation_interval_and_resumes(case, tmp_path):
    expected = train_case(case, tmp_path / "reference")
    frequently_evaluated = train_case(case, tmp_path / "frequent", evaluation_count=4)
    assert len(frequently_evaluated["evaluations"]) == 5
    assert (frequently_evaluated["weights"], frequently_evaluated["evaluations"][-1]) == (
        expected["weights"],
        expected["evaluations"][-1],
    )

    # Stop during the warm-up, within an episode, and before the final evaluation.
    for index, stop_fraction in enumerate((0.125, 0.7, 1)):
        stopped = train_case(case, tmp_path / "resumed", stop_fraction=stop_fraction, resume=index > 0)
        assert len(stopped["evaluations"]) == 1
    assert train_case(case, tmp_path / "resumed", resume=True) == expected


def test_different_seeds_give_different_weights(toy_reference, tmp_path):
    assert train_case("toy", tmp_path, seed=2)["weights"] != toy_reference["weights"]


def test_extended_run_equals_uninterrupted_run(toy_reference, tmp_path):
    train_case("toy", tmp_path, budget_fraction=0.6, keep=True)
    assert train_case("toy", tmp_path, resume=True)["weights"] == toy_reference["weights"]


@pytest.mark.parametrize("corruption", ["truncated", "overwritten"])
def test_corrupt_checkpoint_is_rejected(corruption, tmp_path):
    train_case("toy", tmp_path, stop_fraction=0.125)
    content = (tmp_path / "checkpoint.ckpt").read_bytes()
    middle = len(content) // 2
    tail = b"" if corruption == "truncated" else b"\x55" * 4096 + content[middle + 4096 :]
    (tmp_path / "checkpoint.ckpt").write_bytes(content[:middle] + tail)
    with pytest.raises(UserError, match="corrupt"):
        train_case("toy", tmp_path, resume=True)


def test_truncation_drops_later_rows_and_an_incomplete_row(tmp_path):
    (tmp_path / "metrics.csv").write_text("env_steps,a\n10,1\n20,2\n30,3\n4")
    logger = MetricsFile(tmp_path / "metrics.csv")
    logger.truncate_after_step(20)
    for step, metrics in [(20, {"b": 5}), (30, {"a": 6})]:
        logger.log_metrics(metrics, step)
        logger.save()
    assert logger.path.read_text() == "env_steps,a,b\n10,1,\n20,2,5\n30,6,\n"


def test_nondeterministic_environment_resumes_with_a_new_episode(tmp_path, monkeypatch, capsys):
    trainer_options = {"default_root_dir": tmp_path, "enable_checkpointing": True}
    datamodule = ReplayDataModule(ToyTask("steer"), 17, warmup=99)
    fit_agent(
        make_small_state_agent("sac", datamodule.spec), datamodule, Checkpoints(keep=True), **trainer_options
    )

    monkeypatch.setattr(ReachEnv, "SPEED", 0.2)
    datamodule = ReplayDataModule(ToyTask("steer"), 30, warmup=99)
    agent = make_small_state_agent("sac", datamodule.spec)
    fit_agent(agent, datamodule, Checkpoints(), ckpt_path=tmp_path / "checkpoint.ckpt", **trainer_options)
    assert "did not reproduce the saved episode" in capsys.readouterr().out
    transitions = agent.gather_real_transitions(
        datamodule.replay_buffer, Sampler(datamodule.replay_buffer).get_valid_indices()
    )
    speeds = torch.tensor([0.3] * 17 + [0.2] * 13)[:, None]
    torch.testing.assert_close(
        transitions.next_observation, (transitions.observation + speeds * transitions.action).clamp(-1, 1)
    )
