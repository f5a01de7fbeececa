"""The recurrent state-space model against its equations."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

from modules.world.rssm import RSSM, Posterior, compute_mean_and_std


@pytest.fixture
def rssm():
    model = RSSM(2, 5, stochastic_dim=3, deterministic_dim=4, hidden_dim=6, activation=nn.ELU(inplace=True))
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model.double()


def sample_inputs():
    """Return the embeddings, the previous actions and the noise of 4 steps of 2 sequences."""
    return [torch.randn(4, 2, size).double() for size in (5, 2, 3)]


def compute_reference_step(rssm, sample, hidden, action, embedding):
    """Return h, and (μ, σ) of the prior and of the posterior, with no term taken out of the step."""
    hidden = rssm.cell(functional.elu(rssm.input_layer(torch.cat([sample, action], -1))), hidden)
    prior = rssm.prior_output(functional.elu(rssm.prior_hidden(hidden)))
    posterior = rssm.posterior_output(
        functional.elu(rssm.posterior_hidden(torch.cat([hidden, embedding], -1)))
    )
    return hidden, *((x[:, :3], x[:, 3:].exp().log1p() + 0.1) for x in (prior, posterior))


def test_filtering_and_its_gradients_match_the_stepwise_equations(rssm):
    inputs, features, divergences = sample_inputs(), [], []
    sample, hidden = torch.zeros(2, 3).double(), torch.zeros(2, 4).double()
    for embedding, action, noise in zip(*inputs, strict=True):
        hidden, (prior_mean, prior_std), (mean, std) = compute_reference_step(
            rssm, sample, hidden, action, embedding
        )
        sample = mean + std * noise
        features.append(torch.cat([sample, hidden], -1))
        kl = (prior_std / std).log() + (std**2 + (mean - prior_mean) ** 2) / (2 * prior_std**2) - 0.5
        divergences.append(kl.sum(-1))
    posterior = rssm.observe_sequence(*inputs)
    actual = posterior.features, rssm.compute_kl(posterior)
    expected = torch.stack(features), torch.stack(divergences)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        *(
            torch.autograd.grad(x[-1].sum() + kl.sum(), list(rssm.parameters()))
            for x, kl in (actual, expected)
        )
    )


def test_imagination_samples_the_prior(rssm):
    embeddings, actions, noise = sample_inputs()
    features = torch.randn(2, 7).double()
    imagined = rssm.imagine_sequence(features, actions, noise)
    for step in range(4):
        hidden, (mean, std), _ = compute_reference_step(
            rssm, features[:, :3], features[:, 3:], actions[step], embeddings[step]
        )
        features = torch.cat([mean + std * noise[step], hidden], -1)
        torch.testing.assert_close(imagined[step], features)


def test_zero_output_layers_give_the_known_std(rssm):
    for parameter in rssm.posterior_output.parameters():
        nn.init.zeros_(parameter)
    mean, std = compute_mean_and_std(rssm.observe_sequence(*sample_inputs()).outputs)
    assert not mean.any() and std.flatten().tolist() == pytest.approx([0.7931] * 24, abs=5e-5)


def test_kl_has_the_known_value(rssm):
    def make_outputs(mean, std):
        return torch.tensor([mean] * 3 + [math.log(math.expm1(std - 0.1))] * 3).double()

    nn.init.zeros_(rssm.prior_output.weight)
    rssm.prior_output.bias.data = make_outputs(0, 1)
    posterior = Posterior(torch.randn(1, 1, 7).double(), make_outputs(1, 0.5)[None, None])
    assert rssm.compute_kl(posterior).item() / 3 == pytest.approx(0.8181, abs=5e-5)
