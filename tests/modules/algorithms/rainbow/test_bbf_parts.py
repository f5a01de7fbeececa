"""Known answers for BBF's sizes, schedules, resets, weight decay and acting network."""

from copy import deepcopy

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from datamodules import AtariTask, StepContext
from datamodules.runtime.errors import UserError
from modules import Rainbow
from modules.algorithms.rainbow.annealing import Annealing
from modules.algorithms.rainbow.resets import Resets
from modules.objectives import MapContrastive
from tests.helpers.bbf_agents import build_preset_agent, make_small_bbf
from tests.helpers.toys import SMALL_SIZES, SPECS, make_random_replay_buffer, train_on_random_data

SPEC = SPECS["atari"]


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


def test_parameter_counts():
    with torch.device("meta"):
        agent = build_preset_agent("bbf_cycle", AtariTask("pong").get_spec())
    model = agent.representation
    assert count_parameters(model.encoder) == 1_552_192 and model.latent_shape == (11, 11, 128)
    assert count_parameters(model.forward_model) == count_parameters(model.backward_model) == 302_080
    assert count_parameters(model.projection) == 31_721_472
    assert count_parameters(agent.head) == 31_721_472 + 731_493
    assert count_parameters(model.predictor) == 4_196_352
    frozen_count = sum(parameter.numel() for parameter in agent.parameters() if not parameter.requires_grad)
    assert frozen_count == 1_552_192 + 31_721_472 + 731_493  # one target network
    with FlopCounterMode(display=False) as counter:
        model.encoder(torch.empty(320, 4, 84, 84, device="meta"))  # an update's passes, a backward one as two
    assert round(counter.get_total_flops() / 2e9) == 257


def test_weights_start_xavier_uniform_and_the_target_as_a_copy():
    agent = make_small_bbf(SPEC, "bbf_cycle")
    for name, parameter in agent.named_parameters():
        if parameter.ndim == 1:
            assert not parameter.any(), name
        else:
            bound = (6 / (sum(parameter.shape[:2]) * parameter[0, 0].numel())) ** 0.5
            assert 0.8 * bound < parameter.abs().max() <= bound, name
    torch.testing.assert_close(
        agent.q_target.state_dict(), agent._get_q_network().state_dict(), rtol=0, atol=0
    )


def test_shift_offsets_are_0_to_7():
    params = make_small_bbf(SPEC, shift=4).augmentation.sample_params((500,), torch.Generator())
    assert params.crop_offset.unique().tolist() == list(range(8))


def test_return_schedule():
    n_steps, discounts = Annealing(10, 0.97).compute_return_schedule(torch.arange(12_000), 3, 0.997)
    assert (n_steps.diff().nonzero()[:, 0] + 1).tolist() == [427, 1350, 2390, 3579, 4966, 6633, 8720]
    assert n_steps[[0, -1]].tolist() == [10, 3]
    expected_discounts = [0.97, 0.983130, 0.990513, 0.997]
    assert discounts[[0, 2500, 5000, -1]].tolist() == pytest.approx(expected_discounts, abs=5e-7)


@pytest.mark.parametrize(
    ("annealing", "expected"), [(Annealing(initial_discount=0.0), (3, 0)), (Annealing(1), (1, 1))]
)
def test_value_without_an_initial_one_is_constant(annealing, expected):
    assert annealing.compute_return_schedule(torch.tensor(0), 3, 1.0) == expected


@pytest.mark.parametrize(
    ("method", "expected"), [("bbf", [20_000, 40_000, 60_000]), ("bbf_rr8", [*range(5000, 90_001, 5000)])]
)
def test_reset_steps_of_the_presets(method, expected):
    with torch.device("meta"):
        resets = build_preset_agent(method, SPEC).resets
    assert [step for step in range(1, 120_000) if resets.get_latest_step(step) == step] == expected


def test_schedule_starts_with_learning_and_restarts_at_each_reset():
    agent = make_small_bbf(SPEC, resets={"period": 4, "last_step": 8}, annealing={"update_count": 5})
    agent.configure_optimizers()
    replay_buffer, discounts, optimizer_steps = make_random_replay_buffer(SPEC), [], []
    for env_step in range(5, 13):  # the reset at step 4 precedes learning
        discounts.append(agent.learn(StepContext(env_step, 5, None, replay_buffer, 0))["discount"].item())
        optimizer_steps.append(next(iter(agent.optimizers_by_name["all"].state.values()))["step"].item())
    update_indices = [1, 3, 5, 1, 3, 5, 7, 9]  # of each step's second update
    assert discounts == pytest.approx([1 - 0.03 * 0.1 ** min(1, index / 5) for index in update_indices])
    assert optimizer_steps == [index + 1 for index in update_indices]


def reset_from_ones(agent, seed=0):
    for parameter in agent.parameters():
        parameter.detach().fill_(1)
    agent.reset_networks(torch.Generator().manual_seed(seed))
    return deepcopy(agent.state_dict())


def test_reset_networks():
    agent = make_small_bbf(SPEC, "bbf_cycle")
    train_on_random_data(agent, 1)
    optimizer_state = agent.optimizers_by_name["all"].state

    def list_addresses():
        moments = [tensor for state in optimizer_state.values() for tensor in state.values()]
        return [tensor.data_ptr() for tensor in (*agent.parameters(), *moments)]

    addresses, global_rng_state = list_addresses(), torch.get_rng_state()
    weights = reset_from_ones(agent)
    for name, weight in weights.items():
        kept = 0.5 if any(part in name for part in ("encoder", "_model", "q_target.0")) else 0
        if name.endswith("bias"):
            assert (weight == kept).all(), name
        elif weight.ndim > 1:
            assert weight.mean().item() == pytest.approx(kept, abs=0.08) and weight.std() > 0.03, name
    for online, target in zip(agent._get_q_network().parameters(), agent.q_target.parameters(), strict=True):
        assert online.ndim == 1 or not online.equal(target)
    assert not any(tensor.any() for state in optimizer_state.values() for tensor in state.values())
    assert optimizer_state and list_addresses() == addresses
    assert torch.get_rng_state().equal(global_rng_state)
    torch.testing.assert_close(reset_from_ones(agent), weights, rtol=0, atol=0)
    name = "representation.predictor.weight"
    assert not reset_from_ones(agent, seed=1)[name].equal(weights[name])


def test_reset_restores_noise_scales_and_objectives_and_copies_separate_targets():
    objective = MapContrastive()
    agent = Rainbow(
        SPEC, **SMALL_SIZES[True], resets=Resets(5, shrink_factor=0.8), objectives={"a": objective}
    )
    objective.encoder = agent.representation.encoder  # a shared network must not be replaced with it
    agent.configure_optimizers()
    initial_sigma = deepcopy(agent.head.value.first.sigma.state_dict())
    reset_from_ones(agent)
    torch.testing.assert_close(agent.head.value.first.sigma.state_dict(), initial_sigma)
    model = agent.representation
    assert model.encoder.convs.layers[0].bias.tolist() == pytest.approx([0.8] * 16)
    torch.testing.assert_close(model.target_encoder.state_dict(), model.encoder.state_dict())
    assert not any((weight == 1).any() for weight in objective.parameters() if weight.ndim > 1)


def test_weight_decay_mask():
    agent = make_small_bbf(SPEC).double()
    [optimizer] = agent.configure_optimizers()
    parameters = [parameter for parameter in agent.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.grad = torch.full_like(parameter.detach().fill_(1), 1.5e-4)
    optimizer.step()
    for parameter in parameters:
        assert (parameter - (0.99994 if parameter.ndim > 1 else 0.99995)).abs().max() < 1e-9


@pytest.mark.parametrize("explore", [False, True])
def test_target_selects_actions(explore):
    agent = make_small_bbf(SPEC, evaluation_epsilon=0.0)
    agent.updates = 2 * 2001  # ε has reached 0
    frames = torch.randint(256, (20, *SPEC.observation_shape), dtype=torch.uint8)

    def prefer_action(head, action):
        head.advantage.second.mean.bias.detach().zero_().view(3, -1)[action, -1] = 100

    for action in range(3):
        prefer_action(agent.q_target[1], action)
        prefer_action(agent.head, (action + 1) % 3)
        assert (
            agent.act(frames, torch.Generator(), explore).tolist() == agent(frames).tolist() == [action] * 20
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bootstrap_offset": -3}, "bootstrap_offset must be between -2 and 0"),
        ({"bootstrap_offset": 1}, "bootstrap_offset"),
        ({"annealing.initial_return_steps": 1}, "bootstrap_offset .* 1 step"),
        ({"annealing.initial_return_steps": 0}, "annealing.initial_return_steps"),
        ({"annealing.initial_discount": 1.5}, "annealing.initial_discount"),
        ({"annealing.update_count": 0}, "annealing.update_count"),
        ({"resets.period": 0}, "resets.period"),
        ({"resets.last_step": -1}, "resets.last_step"),
        ({"resets.shrink_factor": 2}, "resets.shrink_factor"),
        ({"architecture.rescale_epsilon": -1}, "architecture.rescale_epsilon"),
        ({"weight_decay": -0.1}, "weight_decay"),
    ],
)
def test_invalid_option_is_rejected(settings, message):
    with pytest.raises(UserError, match=message):
        make_small_bbf(SPEC, **settings)
