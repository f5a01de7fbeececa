"""BBF across resets under graph capture, resume and DDP, and the files that its runs save."""

import json
import subprocess
import sys
from functools import partial

import pytest
import torch

from benchmarks import evaluate, train
from benchmarks.config.lightning_cli import resolve_config
from benchmarks.config.presets import apply_presets
from benchmarks.policy import load_policy
from benchmarks.profiling.operation_counts import count_host_operations
from benchmarks.runs.init_source import resolve_init_source
from benchmarks.runs.weight_transfer import transfer_weights
from datamodules import StepContext
from modules import PlayVirtualRainbow
from modules.acceleration.executor import WARMUP_CALL_COUNT, Executor
from modules.acceleration.kernels import KernelSettings
from tests.helpers.bbf_agents import make_small_bbf, train_across_reset
from tests.helpers.graph_cases import RESUME_STEP, STEP_COUNT, train_case
from tests.helpers.toys import SPECS, make_random_replay_buffer


@pytest.mark.parametrize("period", [18, pytest.param(RESUME_STEP, marks=pytest.mark.slow)])
def test_one_graph_trains_and_resumes_across_resets_like_eager_code(period, tmp_path):
    make_agent = partial(make_small_bbf, method="bbf_cycle", resets={"period": period})
    _, expected = train_case("catch", make_agent, False)
    agents, actual = train_case("catch", make_agent, "emulate", checkpoint_directory=tmp_path)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    reset_step = STEP_COUNT // period * period
    assert [actual["metrics"][reset_step + offset]["return_steps"] for offset in (0, 1)] == [3, 5]
    assert [agent.describe_acceleration()["fallback_reasons"] for agent in agents] == [[], []]
    # A recapture after the reset would add eager calls.
    assert agents[1].executor.replay_count == STEP_COUNT - RESUME_STEP - WARMUP_CALL_COUNT


def test_bfloat16_passes_verification():
    torch.manual_seed(0)
    agent = make_small_bbf(SPECS["atari"], "bbf_cycle")
    agent.configure_optimizers()
    agent.executor = Executor(KernelSettings(gpu_kernels=True, bfloat16=True))
    agent.learn(StepContext(0, 0, None, make_random_replay_buffer(agent.spec), seed=0))
    acceleration = agent.describe_acceleration()
    assert acceleration["bfloat16"] and acceleration["gradient_error"] > 1e-4, acceleration


@pytest.mark.slow
def test_agent_step_has_at_most_20_eager_operations_and_one_synchronization():
    counts = count_host_operations(resolve_config(apply_presets({"method": "bbf_cycle", "task": "pong"})))
    assert 0 < counts["eager_ops_per_step"] <= 20
    assert counts["host_syncs_per_step"] == 1


@pytest.mark.slow
def test_two_ranks_match_one_across_a_reset(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.helpers.bbf_agents", tmp_path], check=True)
    rank_zero_weights, rank_one_weights = (torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(rank_zero_weights, rank_one_weights, rtol=0, atol=0)
    torch.testing.assert_close(rank_zero_weights, train_across_reset(seed=0), rtol=1e-9, atol=1e-9)


@pytest.mark.slow
def test_policy_file_holds_the_target_network(tmp_path, capsys):
    options = "--config=configs/smoke.yaml --method=bbf_cycle --task=breakout --env.max_steps=60"
    assert train.main([*options.split(), "--logging.wandb=false", f"--out={tmp_path}"]) == 0
    run_directory = tmp_path / "bbf_cycle/breakout/seed1"
    agent = PlayVirtualRainbow.load_from_checkpoint(run_directory / "model.ckpt")
    weights = torch.load(run_directory / "policy.pt")["weights"]
    torch.testing.assert_close(weights, agent.q_target.state_dict(prefix="q_target."), rtol=0, atol=0)
    assert load_policy(run_directory).has_all_networks

    (run_directory / "model.ckpt").unlink()
    policy_agent, frames = load_policy(run_directory).agent, torch.randint(256, (5, 4, 84, 84)).byte()
    assert not hasattr(policy_agent, "head")
    assert policy_agent.compute_q_values(frames, None).equal(agent.compute_q_values(frames, None))
    evaluate.main([str(run_directory)])
    score = json.loads((run_directory / "result.json").read_text())["score"]
    assert f"Scored {score:.4f} " in capsys.readouterr().out


def test_policy_file_initializes_the_online_and_the_target_network(tmp_path):
    source, agent = (make_small_bbf(SPECS["atari"]) for _ in range(2))
    torch.save({"weights": source.get_policy_state_dict()}, tmp_path / "policy.pt")
    transfer_weights(agent, resolve_init_source(str(tmp_path)))
    for network in agent.q_target, agent._get_q_network():
        torch.testing.assert_close(network.state_dict(), source.q_target.state_dict(), rtol=0, atol=0)
