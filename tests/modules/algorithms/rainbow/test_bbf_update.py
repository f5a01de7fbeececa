"""BBF's update against a direct implementation of its equations, in float64."""

from copy import deepcopy

import pytest
import torch
from torch.nn import functional

from modules.acceleration.kernels import KernelSettings, use_kernels
from modules.networks.heads.returns import project_onto_support
from tests.helpers.bbf_agents import make_small_bbf
from tests.helpers.toys import SPECS, make_random_replay_buffer

SPEC, SUPPORT = SPECS["atari"], torch.linspace(-10, 10, 51, dtype=torch.float64)


def normalize_maps(x):
    minimum, maximum = x.amin((1, 2, 3), keepdim=True), x.amax((1, 2, 3), keepdim=True)
    return (x - minimum) / (maximum - minimum + 1e-5)


def project_maps(head, z):
    return head.advantage.first.mean(z.permute(0, 2, 3, 1).flatten(1))


def compute_log_probabilities(head, z):
    hidden = project_maps(head, z).relu()
    advantage = head.advantage.second.mean(hidden).view(len(z), -1, 51)
    logits = head.value.second.mean(hidden)[:, None] + advantage - advantage.mean(1, keepdim=True)
    return logits.log_softmax(-1)


def compute_reference_loss(agent, replay_buffer, starts, views, n_step, discount):
    model, (target_encoder, target_head) = agent.representation, agent.q_target

    def encode_frames(encoder, slots, view):
        frames = replay_buffer.gather_observations(slots)
        return normalize_maps(
            agent.augmentation.augment_and_encode(encoder.convs.encoder, frames, view, torch.float64)
        )

    rows, next_slots = torch.arange(len(starts)), starts + n_step - 1
    with torch.no_grad():
        reward = sum(discount**j * replay_buffer.rewards[starts + j].double() for j in range(n_step))
        online, target = (
            compute_log_probabilities(head, encode_frames(encoder, next_slots, views["value"])).exp()
            for encoder, head in ((model.encoder, agent.head), agent.q_target)
        )
        values = reward[:, None] + discount**n_step * SUPPORT
        target = project_onto_support(values, target[rows, (online @ SUPPORT).argmax(1)], SUPPORT)
    z = encode_frames(model.encoder, starts, views["online"])
    losses = -(target * compute_log_probabilities(agent.head, z)[rows, replay_buffer.actions[starts]]).sum(1)
    for k, view in enumerate(zip(*views["future"], strict=True)):
        planes = functional.one_hot(replay_buffer.actions[starts + k], 3)[:, :, None, None]
        z = torch.cat([z, planes.expand(-1, -1, *z.shape[2:])], dim=1)
        for conv in model.forward_model.first, model.forward_model.second:
            z = functional.conv2d(z, conv.weight, conv.bias, padding=1).relu()
        z = normalize_maps(z)
        target_z = encode_frames(target_encoder, starts + k + 1, type(views["future"])(*view))
        prediction, target = model.predictor(project_maps(agent.head, z)), project_maps(target_head, target_z)
        losses = losses + 2 - 2 * functional.cosine_similarity(prediction, target)
    return losses.mean()


@pytest.mark.parametrize("gpu_kernels", [False, True])
def test_update_matches_a_direct_implementation(gpu_kernels):
    torch.manual_seed(0)
    agent, replay_buffer = make_small_bbf(SPEC).double(), make_random_replay_buffer(SPEC)
    for parameter in agent.parameters():  # the target must differ from the online network
        parameter.detach().add_(0.1 * torch.randn_like(parameter))
    reference = deepcopy(agent)
    named_parameters = [item for item in reference.named_parameters() if item[1].requires_grad]
    groups = [
        {
            "params": [value for name, value in named_parameters if name.endswith(suffix)],
            "weight_decay": decay,
        }
        for suffix, decay in (("weight", 0.1), ("bias", 0.0))
    ]
    optimizer, rng = torch.optim.AdamW(groups, lr=1e-4, eps=1.5e-4), torch.Generator()
    agent.configure_optimizers()

    for update_index, n_step, discount in (0, 5, 0.97), (15, 4, 1 - 0.03 * 0.1**0.5), (30, 3, 0.997):
        agent.updates_since_reset.fill_(update_index)
        starts, views = torch.randint(60, (4,)), agent.sample_random_inputs(rng)
        with use_kernels(KernelSettings(gpu_kernels=gpu_kernels)):
            metrics, _ = agent.update(agent.gather_batch(replay_buffer, starts), views, True)

        loss = compute_reference_loss(reference, replay_buffer, starts, views, n_step, discount)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for target, online in zip(
            reference.q_target.parameters(), reference._get_q_network().parameters(), strict=True
        ):
            target.copy_(0.995 * target + 0.005 * online.detach())
        assert metrics["loss/total"].item() == pytest.approx(loss.item(), rel=1e-10)
        torch.testing.assert_close(
            dict(agent.named_parameters()), dict(reference.named_parameters()), rtol=0, atol=1e-11
        )
