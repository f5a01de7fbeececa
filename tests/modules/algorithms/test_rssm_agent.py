"""What PlaNet and Dreamer share: sizes, the model loss, the schedule, acting, resuming and learning."""

import json
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

from benchmarks import evaluate, train
from benchmarks.config.presets import apply_presets
from callbacks import Checkpoints, Evaluation
from datamodules import EnvSpec, ReplayDataModule, StepContext
from datamodules.envs.episode import PolicyState
from datamodules.runtime.errors import UserError
from modules import Dreamer, PlaNet
from modules.core.workloads import UPDATE_WORKLOAD, StepBudget
from modules.world.planners import ClippedCEM
from tests.helpers.memory_task import MemoryTask, compute_memory_score
from tests.helpers.rssm_agents import make_small_dreamer, make_small_planet
from tests.helpers.suites import load_suite_arguments
from tests.helpers.toys import ToyTask, fit_agent, make_random_replay_buffer

SPEC, FULL_SPEC = ToyTask("reach").get_spec(), EnvSpec((3, 64, 64), 6, discrete=False)
parametrize_agents = pytest.mark.parametrize("make_agent", [make_small_planet, make_small_dreamer])


def make_rng():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize(
    ("agent_class", "head_counts"),
    [
        (PlaNet, {"reward_model": 250_201}),
        (Dreamer, {"reward_model": 253_201, "actor": 578_412, "value_model": 413_601}),
    ],
)
def test_default_networks_have_the_authors_parameter_counts(agent_class, head_counts):
    with torch.device("meta"):
        agent = agent_class(FULL_SPEC)
    counts = {name: sum(map(torch.numel, child.parameters())) for name, child in agent.named_children()}
    assert counts == {"encoder": 690_144, "decoder": 3_795_555, "rssm": 300_860 + 257_060} | head_counts


@pytest.mark.parametrize(("method", "action_repeat"), [("planet", 8), ("dreamer", 2)])
def test_preset_has_the_authors_schedule(method, action_repeat):
    settings = apply_presets({"method": method, "task": "cartpole-swingup"})
    assert (settings["env"]["action_repeat"], settings["data"]["warmup"]) == (action_repeat, 5000)
    spec = replace(FULL_SPEC, env_steps_per_action=action_repeat)
    with torch.device("meta"):
        agent = {"planet": PlaNet, "dreamer": Dreamer}[method](spec)
    count_updates = agent.get_workloads()[UPDATE_WORKLOAD].count_units
    budgets = [StepBudget(5000 // action_repeat, steps // action_repeat, 0) for steps in (95_000, 495_000)]
    assert list(map(count_updates, budgets)) == [9600, 49_600]
    cheetah_settings = apply_presets({"method": method, "task": "cheetah-run"})
    assert cheetah_settings["model"]["learning_rate"] == agent.learning_rate


@pytest.mark.parametrize(("make_agent", "reward_weight"), [(make_small_planet, 10), (make_small_dreamer, 1)])
def test_model_loss_sums_over_pixels_and_averages_over_frames(make_agent, reward_weight):
    agent, rng = make_agent(SPEC, free_nats=0).double(), make_rng()
    for layer in agent.decoder.layers[-1], agent.reward_model[-1]:
        nn.init.zeros_(layer.weight)
    batch = agent.sample_batch(make_random_replay_buffer(SPEC), rng)
    batch.observations.fill_(0.5)
    batch.rewards.fill_(3)
    batch.is_valid[-1] = False  # one frame of four
    _, metrics = agent.compute_gradients(batch, agent.sample_random_inputs(rng))
    expected_loss = 0.75 * 20 * 20 * 0.5**2 / 2 + reward_weight * 3**2 / 2 + metrics["kl"].item()
    assert metrics["loss/model"].item() == pytest.approx(expected_loss, abs=1e-12) and metrics["kl"] > 0


@parametrize_agents
def test_acting_step_by_step_gives_the_posterior_of_an_update(make_agent):
    agent, replay_buffer = make_agent(SPEC, batch_size=2).double(), make_random_replay_buffer(SPEC)
    with patch.object(agent, "preprocess_observations", lambda observations, _: observations):
        batch = agent.sample_batch(replay_buffer, make_rng())
    batch.previous_actions[0] = 0  # as at the start of an episode
    states, images, noise, features = [PolicyState(), PolicyState()], [], [], []
    for step, observations in enumerate(batch.observations):
        rng = torch.Generator().manual_seed(step)
        images.append(agent.preprocess_observations(observations, rng))
        noise.append(agent.sample_noise(rng, 2, 3))
        for state, action in zip(states, batch.previous_actions[step].numpy(), strict=True):
            state.previous_action = action if step else None
        agent.act(observations, rng.manual_seed(step), True, states)
        features.append(torch.stack([state["features"] for state in states]))
    random_inputs = agent.sample_random_inputs(rng) | {"posterior": torch.stack(noise)}
    expected, _ = agent.compute_gradients(batch._replace(observations=torch.stack(images)), random_inputs)
    torch.testing.assert_close(torch.stack(features), expected, rtol=0, atol=1e-12)


def test_only_exploration_adds_clipped_noise():
    agent, observations = make_small_planet(SPEC), torch.zeros(500, 1, 20, 20, dtype=torch.uint8)
    agent.select_actions = lambda features, *_: torch.tensor([0.0, 1.0]).expand(len(features), -1)
    assert agent.act(observations[:1], make_rng(), False).tolist() == [[0, 1]]
    actions = agent.act(observations, make_rng(), True)
    assert actions[:, 0].std().item() == pytest.approx(0.3, abs=0.03)
    assert (actions[:, 1] == 1).float().mean().item() == pytest.approx(0.5, abs=0.07)


@parametrize_agents
def test_every_parameter_is_updated_with_a_clipped_gradient(make_agent):
    agent = make_agent(SPEC, free_nats=0, max_grad_norm=1e-3).double()
    agent.configure_optimizers()
    initial_weights = {name: weight.clone() for name, weight in agent.named_parameters()}
    agent.run_phase_iteration(StepContext(0, 0, None, make_random_replay_buffer(SPEC), seed=0))
    assert [name for name, weight in agent.named_parameters() if weight.equal(initial_weights[name])] == []
    for optimizer in agent.optimizers_by_name.values():
        gradient = torch.cat([weight.grad.flatten() for weight in optimizer.param_groups[0]["params"]])
        assert gradient.norm().item() == pytest.approx(1e-3, rel=1e-3)


@parametrize_agents
def test_rollouts_are_open_loop_after_the_context(make_agent):
    agent = make_agent(replace(SPEC, observation_shape=(2, 20, 20), frame_stack=2))
    nn.init.normal_(agent.decoder.linear.weight)  # large enough for a change to survive rounding to bytes
    observations, actions = torch.randint(256, (12, 2, 20, 20), dtype=torch.uint8), torch.rand(11, 2)

    def find_changed_frames(changed_observations, changed_actions):
        frames = agent.predict_rollouts(changed_observations, changed_actions, make_rng()).predicted_frames
        return (frames != rollouts.predicted_frames).flatten(1).any(1).nonzero()[:1].flatten().tolist()

    rollouts = agent.predict_rollouts(observations, actions, make_rng())
    assert rollouts.context_length == 5 and rollouts.real_frames.equal(observations[:, 1:])
    assert (
        rollouts.predicted_frames.shape == (12, 1, 20, 20) and rollouts.predicted_frames.dtype == torch.uint8
    )
    assert find_changed_frames(observations.index_fill(0, torch.tensor(4), 255), actions) == [4]
    assert find_changed_frames(observations.index_fill(0, torch.arange(5, 12), 255), actions) == []
    assert find_changed_frames(observations, actions.index_fill(0, torch.tensor(7), -1)) == [8]
    assert agent.predict_rollouts(observations[:2], actions[:1], make_rng()).context_length == 1


@parametrize_agents
def test_resume_inside_a_phase_and_an_episode_is_exact(make_agent, tmp_path):
    def fit_run(seed, **options):
        torch.manual_seed(seed)
        data, evaluation = ReplayDataModule(ToyTask("reach"), 46, warmup=16), Evaluation(1, every=None)
        agent = make_agent(data.spec)
        options |= {"default_root_dir": tmp_path, "enable_checkpointing": True}
        fit_agent(agent, data, evaluation, Checkpoints(keep=True), **options)
        return data, [agent.state_dict(), data.replay_buffer.state_dict(), evaluation.score, agent.updates]

    _, expected = fit_run(0)
    data, _ = fit_run(0, max_steps=6)
    assert data.pending_iteration.index == 2 and data.episode.policy_state["features"].any()
    _, actual = fit_run(1, ckpt_path=tmp_path / "checkpoint.ckpt")
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@parametrize_agents
def test_model_checkpoint_restores_the_agent_and_its_workloads_run(make_agent, tmp_path):
    agent, step = make_agent(SPEC), StepContext(0, 0, None, make_random_replay_buffer(SPEC), seed=0)
    agent.configure_optimizers()
    for workload in agent.get_workloads().values():
        workload.prepare(step)(step)
    torch.save(agent.get_model_checkpoint(), tmp_path / "model.ckpt")
    loaded = type(agent).load_from_checkpoint(tmp_path / "model.ckpt", weights_only=True)
    observations = step.replay_buffer.frames[:3]
    assert loaded(observations).equal(agent(observations)) and loaded.updates == 1


@pytest.mark.parametrize(
    ("make_invalid", "message"),
    [
        (partial(PlaNet, ToyTask("steer").get_spec()), "needs images and continuous actions"),
        (partial(PlaNet, EnvSpec((3, 16, 20), 1, discrete=False)), "square images .* not 16×20"),
        (partial(PlaNet, EnvSpec((3, 7, 7), 1, discrete=False)), "at least 8×8"),
        (partial(PlaNet, SPEC, sequence_length=1), "sequence_length must be at least 2"),
        (partial(make_small_planet, SPEC, bit_depth=9), "bit_depth must be between 1 and 8"),
        (partial(make_small_dreamer, SPEC, horizon=1), "horizon must be at least 2"),
        (partial(ClippedCEM, population=50), "elites must be between 1 and 50"),
    ],
)
def test_invalid_setting_is_named(make_invalid, message):
    with pytest.raises(UserError, match=message):
        make_invalid()


def test_sequence_must_fit_into_an_episode():
    data = ReplayDataModule(ToyTask("reach"), 100)
    make_small_dreamer(SPEC, sequence_length=13).validate_datamodule(data)
    with pytest.raises(UserError, match="sequence_length must be between 2 and 13, not 14"):
        make_small_dreamer(SPEC, sequence_length=14).validate_datamodule(data)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_agent",
    [
        pytest.param(partial(make_small_planet, planner=ClippedCEM(3, 100, 10, 3)), id="planet"),
        # At the model's learning rate, the actor's tanh saturates before the model predicts the reward.
        # With a horizon of 3 and no target network, the values diverge at a discount of 0.99.
        pytest.param(
            partial(make_small_dreamer, actor_learning_rate=1e-4, value_learning_rate=1e-3, discount=0.8),
            id="dreamer",
        ),
    ],
)
def test_agent_uses_first_observation(make_agent):
    data = ReplayDataModule(MemoryTask(image_size=16), 780, warmup=240)
    sizes = {"filters": 4, "stochastic_dim": 4, "deterministic_dim": 16, "dynamics_dim": 32, "hidden_dim": 32}
    schedule = {"batch_size": 16, "sequence_length": 7, "phase_period": 60, "updates_per_phase": 60}
    agent = make_agent(data.spec, **sizes, **schedule, free_nats=0, learning_rate=1e-3, reward_weight=10)
    fit_agent(agent, data)
    assert compute_memory_score(agent) > 3
    assert compute_memory_score(agent, clears_state=True) < 1


@pytest.mark.slow
@pytest.mark.parametrize("method", ["planet", "dreamer_small"])
def test_saved_policy_of_a_smoke_run_reproduces_its_score(method, tmp_path, capsys):
    options = f"--methods={method}", "--env.shadows=false", "--logging.wandb=false"
    [config] = load_suite_arguments("--config=configs/smoke.yaml", *options).run_configs
    (tmp_path / "run.json").write_text(json.dumps(config))
    assert train.main([f"--config={tmp_path}/run.json", f"--out={tmp_path}"]) == 0
    [run_directory] = tmp_path.glob("*/*/seed1")
    evaluate.main([str(run_directory)])
    score = json.loads((run_directory / "result.json").read_text())["score"]
    assert f"Scored {score:.4f} " in capsys.readouterr().out
