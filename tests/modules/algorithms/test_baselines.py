"""The pixel baselines, through their presets."""

import math

import pytest
import torch
from torch.nn import functional

from benchmarks.config.lightning_cli import resolve_config
from benchmarks.config.presets import apply_presets
from benchmarks.config.settings import flatten_settings
from datamodules import StepContext
from datamodules.replay.samplers import Sampler
from modules.core.optimization import get_unique_parameters
from modules.networks.augmentation import AugmentationParams, make_augmentation
from modules.objectives import Encoded
from tests.helpers.toys import (
    SPECS,
    make_random_replay_buffer,
    make_small_pixel_agent,
    train_on_random_data,
)


def sample_first_batch(agent):
    step, rng = (
        StepContext(0, 0, None, make_random_replay_buffer(agent.spec), seed=0),
        torch.Generator().manual_seed(0),
    )
    batch = (
        agent.gather_batch(step.replay_buffer, agent.make_sampler(step.replay_buffer).sample_indices(16, rng))
        if agent.spec.discrete
        else agent.sample_batch(step.replay_buffer, rng)
    )
    agent.configure_optimizers()
    return batch, agent.sample_random_inputs(rng)


@pytest.mark.parametrize(
    ("family", "method"), [("dmc", "curl"), ("dmc", "sac_ae"), ("dmc", "enc_dec_inv"), ("atari", "curl")]
)
def test_auxiliary_loss_trains_the_encoder_and_its_own_networks_only(family, method):
    agent = make_small_pixel_agent(method, SPECS[family])
    batch, random_inputs = sample_first_batch(agent)
    z = agent.representation.encode(batch.windows.observations[0], random_inputs["online"])
    agent.compute_auxiliary_losses(z, batch.windows, 1.0, random_inputs)[0].mean().backward()
    trained = {
        parameter for parameter in agent.parameters() if parameter.grad is not None and parameter.grad.any()
    }
    expected = get_unique_parameters(agent.representation.encoder, *agent.objectives.values())
    assert trained == {parameter for parameter in expected if parameter.requires_grad}


def test_sac_ae_target_is_the_five_bit_image():
    agent = make_small_pixel_agent("sac_ae", SPECS["dmc"])
    (batch, random_inputs), objective = sample_first_batch(agent), agent.objectives["reconstruction"]
    for parameter in objective.parameters():
        parameter.data.zero_()
    z, dither = torch.full((32, 50), 2.0), random_inputs["objective/reconstruction"]["dither"]
    losses = objective(
        Encoded(agent.representation, batch.windows, z, random_inputs["online"], None), {"dither": dither}
    )
    target = ((batch.transitions.observation / 8).floor() + dither) / 32 - 0.5
    torch.testing.assert_close(losses, target.square().mean((1, 2, 3)) + 1e-6 * 100)


def test_sac_ae_first_updates_all_train_the_actor():
    agent = make_small_pixel_agent("sac_ae", SPECS["dmc"], first_updates=6)
    train_on_random_data(agent, 3)
    assert (agent.updates, agent.optimizers_by_name["temperature"].state[agent.log_alpha]["step"]) == (8, 7)


def test_drq_sums_four_errors_against_the_mean_of_two_targets():
    agent = make_small_pixel_agent("drq", SPECS["dmc"]).double()
    batch, random_inputs = sample_first_batch(agent)
    transitions = batch.transitions

    def shift_images(images, purpose, view):
        padded = functional.pad(images.double() / 255, [4] * 4, "replicate")
        return torch.stack(
            [
                image[:, r : r + 20, c : c + 20]
                for image, (r, c) in zip(padded, random_inputs[purpose].crop_offset[view], strict=True)
            ]
        )

    target = 0
    for view in (0, 1):
        images = shift_images(transitions.next_observation, "next", view)
        action, log_p = agent.actor(
            agent.actor_neck(agent.encoder.convs(images)), random_inputs["next_action"][view]
        )
        value = (
            agent.target_critic(agent.representation.target_encoder(images), action).amin(0)
            - agent.log_alpha.exp() * log_p
        )
        target += (transitions.reward + 0.99 * value) / 2
    latents = [agent.encoder(shift_images(transitions.observation, "current", view)) for view in (0, 1)]
    expected = sum((q - target).square().mean() for z in latents for q in agent.critic(z, transitions.action))
    assert max(z.abs().max() for z in latents) < 1
    assert agent.update_critic(transitions, random_inputs)["loss/critic"].item() == pytest.approx(
        expected.item(), rel=1e-9
    )


def test_translation_zero_pads_the_center_crop_equally_for_both_states():
    image, translate = (
        torch.randint(1, 256, (1, 3, 108, 108), dtype=torch.uint8),
        make_augmentation("translate", 108, 108),
    )
    for corner, (top, left) in {(8, 0): (0, 8), (4, 4): (4, 4)}.items():
        canvas = torch.zeros_like(image)
        canvas[..., top : top + 100, left : left + 100] = image[..., 4:104, 4:104]
        assert torch.equal(
            translate.crop_uint8(image, AugmentationParams(torch.tensor([corner]), None)), canvas
        )
    assert translate.offset_count == 9 and torch.equal(
        translate.center_crop(image, torch.float32), canvas / 255
    )
    _, random_inputs = sample_first_batch(make_small_pixel_agent("rad_translate", SPECS["dmc"]))
    assert torch.equal(random_inputs["current"].crop_offset, random_inputs["next"].crop_offset)


def test_atari_drq_has_the_huber_loss_of_a_scalar_q_and_uniform_replay():
    agent = make_small_pixel_agent("drq", SPECS["atari"], shift=0, intensity=0)
    batch, random_inputs = sample_first_batch(agent)
    transitions = batch.transitions
    target = transitions.reward + transitions.discount * agent.compute_q_values(
        transitions.next_observation, None
    ).amax(1)
    expected = functional.huber_loss(
        agent.compute_q_values(transitions.observation, None)[range(16), transitions.action], target
    )
    assert agent.update(batch, random_inputs, True)[0]["loss/rl"].item() == pytest.approx(
        expected.item(), rel=1e-5
    )
    replay_buffer = make_random_replay_buffer(agent.spec)
    agent.learn(StepContext(0, 0, None, replay_buffer, seed=0))
    assert (replay_buffer.priority[:80] == 1).all()


def test_epsilon_decays_linearly_in_agent_steps():
    agent, images = (
        make_small_pixel_agent("otr", SPECS["atari"]),
        torch.zeros(20_000, 1, 20, 20, dtype=torch.uint8),
    )
    for steps, epsilon in [(0, 1), (25_000, 0.505), (80_000, 0.01)]:
        agent.updates = 8 * steps
        mode_frequency = agent.act(
            images, torch.Generator().manual_seed(0), explore=True
        ).bincount().max() / len(images)
        assert mode_frequency == pytest.approx(1 - epsilon * 2 / 3, abs=0.01)


def test_der_gives_new_transitions_the_highest_priority_and_samples_from_every_stratum():
    agent, replay_buffer = (
        make_small_pixel_agent("der", SPECS["atari"]),
        make_random_replay_buffer(SPECS["atari"]),
    )
    assert Sampler(replay_buffer).sample_indices(8, torch.Generator(), stratified=True).div(
        10, rounding_mode="floor"
    ).tolist() == list(range(8))
    agent.configure_optimizers()
    agent.learn(StepContext(0, 0, None, replay_buffer, seed=0))
    highest = replay_buffer.priority.max().item()
    replay_buffer.add_transition(0, 0.0, replay_buffer.frames[0].numpy(), False, False)
    assert replay_buffer.priority[80] == highest == pytest.approx(math.log(51) ** 0.5, abs=0.05)


def test_presets_apply_task_specific_settings():
    def get_setting(method, task, key):
        return flatten_settings(
            resolve_config(apply_presets({"method": method, "task": task}), workers=None)
        )[key]

    weight = "model.objectives.contrastive.init_args.weight"
    assert [get_setting("curl", game, weight) for game in ("pong", "alien")] == [0.01, 1]
    assert [get_setting(method, "cheetah-run", "model.learning_rate") for method in ("curl", "drq")] == [
        2e-4,
        1e-3,
    ]
