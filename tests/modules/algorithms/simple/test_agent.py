"""SimPLe's schedule, options, resume, graph capture and saved files."""

import signal
from collections import Counter
from dataclasses import replace
from functools import partial
from itertools import islice

import pytest
import torch
from lightning import Callback
from torch import nn

from callbacks import Checkpoints
from datamodules import ReplayDataModule, StepContext, TrainingPhase
from datamodules.phases import PhaseIteration, PhaseSchedule
from datamodules.runtime.errors import UserError
from modules import SimPLe
from modules.acceleration.executor import Executor
from modules.acceleration.kernels import KernelSettings
from modules.algorithms.simple import PPOSettings, RoundSchedule, VideoModelSettings
from modules.algorithms.simple.rounds import MODEL_PHASE, REAL_PHASE, SIMULATED_PHASE
from modules.core.workloads import UPDATE_WORKLOAD, StepBudget
from tests.helpers.simple_agents import SMALL_SETTINGS, SquareTask, make_small_simple
from tests.helpers.toys import ToyTask, fit_agent, make_random_replay_buffer

TASK = SquareTask("controlled")
SPEC = TASK.get_spec()


def make_step():
    return StepContext(80, 0, None, make_random_replay_buffer(SPEC), seed=0)


def test_default_schedule_matches_the_authors():
    schedule = PhaseSchedule(RoundSchedule().iterate_phases(0, 1), steps=102_400)
    assert schedule.count_iterations() == {MODEL_PHASE: 255_000, SIMULATED_PHASE: 19_000, REAL_PHASE: 32}
    assert schedule.phases[:4] == [
        (REAL_PHASE, 3200, 1),
        (REAL_PHASE, 6400, 1),
        (MODEL_PHASE, 6400, 45_000),
        (SIMULATED_PHASE, 6400, 1000),
    ]
    iteration_counts = [phase.iteration_count for phase in schedule.phases if phase.name == SIMULATED_PHASE]
    assert iteration_counts == [1000] * 7 + [2000] + [1000] * 3 + [2000] + [1000] * 2 + [3000]


def test_collections_follow_the_warmup_in_agent_steps():
    agent = make_small_simple(replace(SPEC, env_steps_per_action=4))
    assert [phase.env_steps for phase in islice(agent.iterate_training_phases(10), 5)] == [
        44,
        76,
        76,
        76,
        108,
    ]


@pytest.mark.parametrize(
    "settings", [{"rounds": 1}, {"rounds": None, "model_updates": 0}], ids=["one_round", "empty_rounds"]
)
def test_schedule_ends_if_no_phase_remains(settings):
    schedule = RoundSchedule(real_iterations=0, simulated_iterations=0, **settings)
    assert list(schedule.iterate_phases(0, 1)) == [TrainingPhase(MODEL_PHASE, 6400, 45_000)]


def test_workloads_run_and_count_the_updates_of_a_run():
    data, agent = ReplayDataModule(TASK, 40, warmup=0), make_small_simple(SPEC)
    workloads = agent.get_workloads()
    counts = {name: workload.count_units(StepBudget(0, 40, 7)) for name, workload in workloads.items()}
    assert counts == {UPDATE_WORKLOAD: 5 + 2, "rollout": 4 * 3, "ppo": (4 + 5) * 3}
    fit_agent(agent, data)
    assert agent.video_model.update_count == 7 and agent.updates == 7 + 27
    for workload in workloads.values():
        workload.prepare(make_step())(make_step())
    assert agent.updates == 7 + 27 + 2


def test_simulated_observations_are_stacks_of_consecutive_frames():
    rollouts = make_small_simple(SPEC).simulate_rollouts(step := make_step())
    observations = rollouts.observations
    assert observations.shape == (4, 2, *SPEC.observation_shape) and rollouts.not_done.all()
    assert observations[0, 0].equal(step.replay_buffer.frames[:2, 0])
    assert observations[1:, :, 0].equal(observations[:-1, :, 1])
    assert not observations[1:, :, 1].equal(observations[:-1, :, 1])


@pytest.mark.parametrize(
    ("explore", "temperature", "expected_frequency"), [(True, 0.5, 0.75), (False, 0.5, 0.9), (False, 0, 1)]
)
def test_actions_are_sampled_at_their_temperature(explore, temperature, expected_frequency):
    agent = make_small_simple(SPEC, evaluation_temperature=temperature)
    agent.policy.logit_head.bias = nn.Parameter(torch.tensor([1.0, 3.0]).log())
    observations = torch.zeros(3000, *SPEC.observation_shape, dtype=torch.uint8)
    actions = agent.act(observations, torch.Generator().manual_seed(0), explore)
    assert actions.double().mean().item() == pytest.approx(expected_frequency, abs=0.02)


class StopAtBatches(Callback):
    """Records each batch, and stops the fit after those in ``stop_points``."""

    def __init__(self, stop_points=()):
        self.stop_points, self.metrics = stop_points, {}

    def on_train_batch_end(self, trainer, agent, outputs, step, _):
        position = (step.env_step, *(step.phase[:2] if step.phase else ()))
        assert position not in self.metrics
        self.metrics[position] = dict(outputs)
        if position in self.stop_points:
            self.checkpoints.record_signal(signal.SIGTERM, None)


def train_with_stops(directory, stop_points=(), **settings):
    """Resume after each of ``stop_points``. Return the agent of each fit, and all that the run computed."""
    agents, recorder = [], StopAtBatches(stop_points)
    for index in range(len(stop_points) + 1):
        torch.manual_seed(index)
        data, recorder.checkpoints = ReplayDataModule(TASK, 36, warmup=0), Checkpoints()
        agents.append(make_small_simple(SPEC, **settings))
        options = {"default_root_dir": directory, "enable_checkpointing": True}
        checkpoint_path = directory / "checkpoint.ckpt" if index else None
        fit_agent(agents[-1], data, recorder, recorder.checkpoints, ckpt_path=checkpoint_path, **options)
    assert data.is_finished and recorder.metrics.keys() >= set(stop_points)
    metrics = {str(position): values for position, values in recorder.metrics.items()}
    return agents, (agents[-1].state_dict(), data.replay_buffer.state_dict(), metrics, agents[-1].updates)


def test_resume_is_exact_in_an_episode_and_in_each_phase(tmp_path):
    stop_points = [(11,), (16, REAL_PHASE, 0), (16, MODEL_PHASE, 2), (16, SIMULATED_PHASE, 0), (23,)]
    _, expected = train_with_stops(tmp_path / "uninterrupted")
    _, actual = train_with_stops(tmp_path / "resumed", stop_points)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_emulated_graphs_match_eager_code(tmp_path):
    schedule = replace(SMALL_SETTINGS["schedule"], first_model_updates=8, model_updates=6)
    _, expected = train_with_stops(tmp_path / "eager", schedule=schedule, cuda_graph=False)
    [agent], actual = train_with_stops(tmp_path / "graphs", schedule=schedule, cuda_graph="emulate")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert agent.describe_acceleration()["fallback_reasons"] == [] and agent.executor.replay_count > 30


def test_gpu_kernels_pass_their_verification():
    results = []
    for gpu_kernels in False, True:
        torch.manual_seed(0)
        agent = make_small_simple(SPEC).double()
        agent.configure_optimizers()
        agent.executor = Executor(KernelSettings(gpu_kernels=gpu_kernels))
        for name in MODEL_PHASE, MODEL_PHASE, SIMULATED_PHASE:
            agent.run_phase_iteration(make_step()._replace(phase=PhaseIteration(name, 0, 1)))
        assert agent.executor.fallback_reasons == []
        results.append(agent.state_dict())
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.slow
def test_prediction_steps_compile_without_graph_breaks_or_recompilation():
    agent, graph_counts = make_small_simple(SPEC, horizon=4), Counter()
    torch.compiler.reset()
    for name in SimPLe.gpu_compiled_methods:

        def record_graph(graph, example_inputs, name=name):
            graph_counts[name] += 1
            return graph

        method = getattr(SimPLe, name).__wrapped__.__get__(agent)
        setattr(agent, name, torch.compile(method, backend=record_graph, fullgraph=True, dynamic=False))
    agent.configure_optimizers()
    for _ in range(2):
        agent.train_model(make_step())
        agent.simulate_rollouts(make_step())
    assert graph_counts == {"_predict_training_step": 2, "_predict_step": 1}  # the context is a larger batch


def test_predicted_frames_depend_only_on_the_context_and_the_actions():
    agent = make_small_simple(SPEC, rollout_length=6)
    observations = make_step().replay_buffer.gather_observations(torch.arange(1, 7))
    actions = torch.tensor([0, 1, 1, 0, 1])

    def predict_rollouts(observations, actions):
        return agent.predict_rollouts(observations, actions, torch.Generator().manual_seed(0))

    real_frames, predicted_frames, context_length = predict_rollouts(observations, actions)
    assert real_frames.equal(make_step().replay_buffer.frames[:7]) and context_length == 2
    assert predicted_frames.shape == real_frames.shape and predicted_frames[:2].equal(real_frames[:2])
    observations[1:] = 0
    assert predict_rollouts(observations, actions).predicted_frames.equal(predicted_frames)
    assert not predict_rollouts(observations, 1 - actions).predicted_frames.equal(predicted_frames)


def test_model_checkpoint_restores_the_networks_and_settings(tmp_path):
    agent = make_small_simple(SPEC)
    agent.video_model.update_count.fill_(3)
    torch.save(agent.get_model_checkpoint(), tmp_path / "model.ckpt")
    loaded = SimPLe.load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    torch.testing.assert_close(loaded.state_dict(), agent.state_dict(), rtol=0, atol=0)
    assert (loaded.schedule, loaded.video_model.settings) == (agent.schedule, agent.video_model.settings)


@pytest.mark.parametrize(
    ("make_invalid", "message"),
    [
        (partial(make_small_simple, ToyTask("reach").get_spec()), "needs images and discrete actions"),
        (partial(make_small_simple, SPEC, horizon=1), "horizon must be at least 2"),
        (partial(SimPLe, SPEC, rollout_length=7), "rollout_length must be at least 8"),
        (partial(SimPLe, SPEC, rollouts=7), "multiple of schedule.real_iterations × rollouts = 14"),
        (partial(SimPLe, SPEC, schedule=RoundSchedule(64)), "at least 256, not 64"),
        (partial(SimPLe, SPEC, filters=(8,)), "must have the same positive length, not 1, 2 and 2"),
        (partial(VideoModelSettings, channels=6), "channels must be a positive multiple of 4, not 6"),
        (partial(VideoModelSettings, bits=0), "bits must be a positive multiple of 8, not 0"),
        (partial(VideoModelSettings, dropout=1), "dropout must be between 0 and 0.99"),
        (partial(PPOSettings, epochs=0), "epochs must be at least 1"),
        (partial(RoundSchedule, rounds=0, real_iterations=0), "nothing is trained"),
    ],
)
def test_invalid_setting_is_named(make_invalid, message):
    with pytest.raises(UserError, match=message):
        make_invalid()


def test_replay_buffer_must_hold_a_collection():
    agent = make_small_simple(SPEC, schedule=RoundSchedule(64))
    with pytest.raises(UserError, match=r"data\.capacity of at least 130, not 100"):
        agent.validate_datamodule(ReplayDataModule(TASK, 1000, capacity=100))
