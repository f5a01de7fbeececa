"""CAT's parts, and both methods, learn problems with known optima."""

import pytest
import torch

from callbacks import Evaluation
from datamodules.imitation import CorrectionDataModule, ImitationDataModule, Rollout
from modules import CAT, GAIL
from tests.helpers.imitation import DATASET_ID, UnstableTask
from tests.helpers.toys import fit_agent

pytestmark = pytest.mark.slow

SPEC = UnstableTask().get_spec()


def test_discriminator_learns_density_ratio():
    agent = GAIL(SPEC, discriminator_entropy=0.0, compile=False)
    agent.configure_optimizers()
    for _ in range(500):
        policy_pairs, expert_pairs = (torch.randn(1024, 2) + torch.tensor([mean, 0]) for mean in (-1, 1))
        agent.update_discriminator("imitator", policy_pairs, expert_pairs)
    states = torch.linspace(-1, 1, 21)
    logits = agent.imitator.discriminator(torch.stack([states, torch.zeros(21)], 1))
    torch.testing.assert_close(logits, 2 * states, rtol=0, atol=0.3)


def test_corrector_reaches_penalized_optimum():
    agent, rng = CAT(SPEC, value_epochs=1, batch_size=512, compile=False), torch.Generator().manual_seed(0)
    agent.configure_optimizers()
    corrector = agent.corrector
    corrector.make_pairs = lambda observations, actions: torch.cat([observations[..., 1:], actions], -1)
    corrector.discriminator.compute_rewards = lambda pairs: -(pairs[..., 1] - 0.5).square()
    for index in range(60):
        observations = torch.stack([2 * torch.rand(2, 2048) - 1, torch.zeros(2, 2048)], -1)
        actions = corrector.sample_actions(observations[:1], rng)
        rollout = Rollout(index, observations, actions, torch.zeros(1, 2048, dtype=torch.bool))
        agent.learn_from_rollout("corrector", rollout, torch.zeros(1, 2), rng)
    distorted_actions = torch.linspace(-1, 1, 21)
    means = corrector.compute_mean_actions(torch.stack([distorted_actions, torch.zeros(21)], 1))
    torch.testing.assert_close(means[:, 0], (0.5 + 0.1 * distorted_actions) / 1.1, rtol=0, atol=0.03)


@pytest.mark.usefixtures("dataset_path")
def test_correction_improves_success_rate():
    data = CorrectionDataModule(UnstableTask(), 56_000, distortion=0.5, demonstrations=DATASET_ID)
    agent = CAT(SPEC, rollout_steps=1024, correction_iterations=10, compile=False)
    evaluation = Evaluation(20, every=56_000)
    metrics = fit_agent(agent, data, evaluation).callback_metrics
    assert metrics["success/distorted"] < 0.1 and metrics["success/corrected"] >= 0.9
    assert sum(evaluation.history[0]["returns"]) / 20 < 22 and evaluation.score == 30


@pytest.mark.usefixtures("dataset_path")
def test_gail_learns_to_stabilize():
    data = ImitationDataModule(UnstableTask(), 16_000, demonstrations=DATASET_ID)
    evaluation = Evaluation(20, every=16_000)
    fit_agent(GAIL(SPEC, rollout_steps=1024, compile=False), data, evaluation)
    assert sum(evaluation.history[0]["returns"]) / 20 < 22 and evaluation.score == 30
