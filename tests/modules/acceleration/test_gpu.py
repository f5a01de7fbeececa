"""GPU results equal CPU results, CUDA graphs equal eager code, and a run resumes on either device."""

import os
import signal
from copy import deepcopy

import pytest
import torch
from torch.utils._pytree import tree_map_only

from callbacks import CycleWarmup
from datamodules import StepContext
from modules.acceleration.cuda_graphs import CudaGraph
from modules.acceleration.executor import WARMUP_CALL_COUNT, Executor
from modules.core import agent as agent_module
from tests.helpers.graph_cases import CASES, FAULTS, train_case
from tests.helpers.processes import (
    BREAKOUT,
    BREAKOUT_RUN,
    has_reached_step,
    read_result,
    run_command,
    start_command,
    wait_until,
)
from tests.helpers.toys import (
    PRESETS,
    SPECS,
    ToyTask,
    make_random_replay_buffer,
    make_small_pixel_agent,
    make_small_state_agent,
)

pytestmark = pytest.mark.gpu

GPU_TRAINER_OPTIONS = {"accelerator": "cuda", "devices": 1}
NO_GPU_ENVIRONMENT = os.environ | {"CUDA_VISIBLE_DEVICES": ""}


@pytest.mark.parametrize(("family", "method"), [*PRESETS, ("mujoco", "sac")])
def test_captured_updates_equal_those_of_a_cpu(family, method):
    agent = (
        make_small_pixel_agent(method, SPECS[family])
        if family in SPECS
        else make_small_state_agent(method, ToyTask("steer").get_spec())
    )
    agent.double().first_updates = 1
    gpu_agent, replay_buffer = deepcopy(agent).cuda(), make_random_replay_buffer(agent.spec)
    cpu_results, gpu_results = [], []

    def update_on_both_devices(batch, random_inputs, is_periodic_update, update_on_cpu=agent.update):
        gpu_arguments = tree_map_only(torch.Tensor, torch.Tensor.cuda, (batch, random_inputs))
        gpu_results.append(gpu_agent.run_accelerated(gpu_agent.update, *gpu_arguments, is_periodic_update))
        cpu_results.append(update_on_cpu(batch, random_inputs, is_periodic_update))
        return cpu_results[-1]

    for device_agent in agent, gpu_agent:
        device_agent.configure_optimizers()
        CycleWarmup(1).attach_agent(device_agent)
    agent.update = update_on_both_devices
    for step in range(10):
        agent.learn(StepContext(step, 0, None, replay_buffer, seed=0))
    torch.testing.assert_close(gpu_results, cpu_results, rtol=1e-6, atol=1e-8, check_device=False)
    assert gpu_agent.executor.replay_count and gpu_agent.executor.fallback_reasons == []


@pytest.mark.parametrize("case", CASES)
def test_cuda_graphs_train_and_resume_like_eager_code(case, tmp_path, monkeypatch):
    monkeypatch.setattr(agent_module, "ACTING_WARMUP_CALL_COUNT", 2)
    _, expected = train_case(*CASES[case], False, **GPU_TRAINER_OPTIONS)
    agents, actual = train_case(*CASES[case], True, checkpoint_directory=tmp_path, **GPU_TRAINER_OPTIONS)
    for trained_agent in agents:
        acceleration = trained_agent.describe_acceleration()
        assert (acceleration["cuda_graph"], acceleration["fallback_reasons"]) == (True, [])
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("fault", FAULTS)
def test_faulty_code_falls_back_to_eager_training_with_the_reason(fault):
    make_agent, callbacks, reason = FAULTS[fault]
    _, expected = train_case("catch", make_agent, False, *callbacks, **GPU_TRAINER_OPTIONS)
    [trained_agent], actual = train_case("catch", make_agent, True, *callbacks, **GPU_TRAINER_OPTIONS)
    assert reason in trained_agent.describe_acceleration()["fallback_reasons"][0]
    torch.testing.assert_close(actual, expected, rtol=1e-6, atol=1e-8)


def test_replay_samples_from_the_given_generator_and_advances_it():
    def sample_values(size, rng):
        noise = torch.randn(size, generator=rng, device="cuda")
        return noise, torch.randperm(size, generator=rng, device="cuda")

    executor = Executor(graph_type=CudaGraph)
    for seed in range(8):
        actual_rng, expected_rng = (torch.Generator("cuda").manual_seed(seed) for _ in range(2))
        for size in 5, 5, 900:
            actual = executor.run_function(sample_values, size, actual_rng)
            torch.testing.assert_close(actual, sample_values(size, expected_rng), rtol=0, atol=0)
    assert executor.replay_count == 8 * 3 - 2 * WARMUP_CALL_COUNT


def test_replay_is_valid_after_another_graph_is_destroyed():
    x = torch.randn(64, 16_384, device="cuda")  # a long reduction, for which cuBLAS uses its workspace
    executors = [Executor(graph_type=CudaGraph) for _ in range(2)]
    for executor in executors:
        for _ in range(WARMUP_CALL_COUNT + 2):
            expected = executor.run_function(torch.mm, x, x.T.contiguous())
    executors[0].close()
    torch.cuda.empty_cache()
    assert executors[1].run_function(torch.mm, x, x.T.contiguous()).equal(expected)
    assert executors[1].fallback_reasons == []


@pytest.mark.parametrize(
    "fail_capture",
    [
        torch.cuda.synchronize,
        lambda: torch.tensor([1.0], device="cuda"),
        lambda: torch.cuda.current_stream().query(),
    ],
    ids=["synchronize", "upload", "driver_error"],
)
def test_device_is_usable_after_a_failed_capture(fail_capture):
    def add_noise(tensor, rng):
        noise = torch.rand(1, generator=rng, device="cuda") + torch.rand(1, device="cuda")
        fail_capture()
        return tensor + noise

    executor, rng = Executor(graph_type=CudaGraph), torch.Generator("cuda")
    for value in range(6):
        assert value <= executor.run_function(add_noise, torch.tensor(value, device="cuda"), rng) <= value + 2
    torch.cuda.empty_cache()
    assert "cannot be captured" in executor.fallback_reasons[0]


@pytest.mark.parametrize("task", ["cartpole-swingup", "boxing", "hopper"])
def test_suite_trains_on_the_gpu_and_its_policy_evaluates_on_a_cpu(task, tmp_path):
    options = f"--tasks={task}", "--logging.wandb=false", "--out", tmp_path
    run_command("run", "--config=configs/smoke.yaml", *options)
    (run_directory,) = tmp_path.glob("*/*/seed1")
    assert (read_result(run_directory)["status"], read_result(run_directory)["device"]) == (
        "finished",
        "cuda",
    )
    acceleration = read_result(run_directory)["acceleration"]
    assert (acceleration["cuda_graph"], acceleration["fallback_reasons"]) == (True, [])
    run_command("evaluate", run_directory, "--episodes=1", env=NO_GPU_ENVIRONMENT)


@pytest.mark.parametrize(
    ("initial_environment", "resume_environment", "device"),
    [(None, NO_GPU_ENVIRONMENT, "cpu"), (NO_GPU_ENVIRONMENT, None, "cuda")],
)
def test_stopped_run_resumes_on_another_device_type(
    initial_environment, resume_environment, device, tmp_path
):
    options = *BREAKOUT, "--steps=640", "--out", tmp_path
    process = start_command("run", *options, env=initial_environment)
    wait_until(has_reached_step(tmp_path / BREAKOUT_RUN, 80), process)
    process.send_signal(signal.SIGTERM)
    process.communicate()
    run_command("run", *options, env=resume_environment)
    record = read_result(tmp_path / BREAKOUT_RUN)
    assert (record["device"], record["updates"], len(record["resumed_from"])) == (device, 2 * 580, 1)
