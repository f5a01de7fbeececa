"""The video model learns a stochastic transition, and the policy learns inside the model."""

import pytest
import torch
from lightning import Callback

from datamodules import ReplayDataModule
from modules.algorithms.simple import PPOSettings, RoundSchedule, VideoModelSettings
from tests.helpers.simple_agents import POSITION_COUNT, SquareTask, draw_squares, make_small_simple
from tests.helpers.toys import fit_agent

pytestmark = pytest.mark.slow

STEP_COUNT, SAMPLE_COUNT = 400, 100

# With the default dropout rates, a model of this width still has wrong pixels after 900 updates.
MODEL = VideoModelSettings(
    channels=8,
    state_channels=4,
    blocks=2,
    posterior_channels=(16, 16),
    bits=8,
    prior_dim=16,
    reward_dim=8,
    dropout=0,
    bottleneck_dropout=0,
    prior_dropout=0,
    learning_rate=0.02,
    annealing_updates=200,
)


class RestoreDefaultLearningRate(Callback):
    """Lowers the model's learning rate after 500 updates. At 0.02, the outcome frequencies fluctuate."""

    def on_train_batch_end(self, trainer, agent, *_):
        if agent.updates == 500:
            agent.optimizers_by_name["video_model"].param_groups[0]["lr"] = VideoModelSettings().learning_rate


def train_one_round(task_name, model_updates, simulated_iterations, *callbacks, **settings):
    """Collect steps with the initial policy, and run one round without PPO on real steps."""
    data = ReplayDataModule(SquareTask(task_name), STEP_COUNT, seed=torch.initial_seed(), warmup=0)
    schedule = RoundSchedule(
        STEP_COUNT,
        real_iterations=0,
        first_model_updates=model_updates,
        simulated_iterations=simulated_iterations,
    )
    agent = make_small_simple(
        data.spec, batch_size=4, horizon=2, video_model=MODEL, schedule=schedule, **settings
    )
    fit_agent(agent, data, *callbacks)
    return agent


def make_observations():
    """Return the frame stack after a move to the right, for each position."""
    return torch.stack(
        [torch.from_numpy(draw_squares([index - 1, index])) for index in range(POSITION_COUNT)]
    )


@torch.no_grad()
def measure_outcome_frequencies(model):
    """Return how often a sampled frame equals the square's move to the left and to the right."""
    observations = make_observations().repeat(SAMPLE_COUNT, 1, 1, 1)
    positions = torch.arange(len(observations)) % POSITION_COUNT
    frames, _, _ = model.predict_step(
        observations[:, -1:],
        model.compute_context_state(observations),
        torch.randint(2, positions.shape),
        model.sample_prior_quantiles(positions.shape, torch.Generator().manual_seed(0)),
    )
    outcomes = torch.stack(
        [torch.from_numpy(draw_squares((positions + move).tolist())) for move in (-1, 1)], 1
    )
    return (frames == outcomes).flatten(2).all(2).double().view(SAMPLE_COUNT, POSITION_COUNT, 2).mean(0)


def test_model_samples_both_outcomes():
    agent = train_one_round("random", 750, 0, RestoreDefaultLearningRate())
    frequencies = measure_outcome_frequencies(agent.video_model)
    print(f"Frequencies of left and right, by position: {frequencies.tolist()}")
    assert frequencies.sum(1).mean() >= 0.9
    assert ((frequencies >= 0.3) & (frequencies <= 0.7)).all()


def test_policy_learns_in_model():
    ppo = PPOSettings(discount=0.5, learning_rate=1e-3, minibatch_length=4)
    agent = train_one_round("controlled", 200, 20, rollouts=8, rollout_length=9, hidden_dim=32, ppo=ppo)
    probabilities = agent.policy(make_observations())[0].softmax(-1)[:, 1]
    print(f"Probabilities of the rewarded action, by position: {probabilities.tolist()}")
    assert probabilities.min() > 0.9
