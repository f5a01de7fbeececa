"""Agents that must learn, through the Trainer."""

from functools import partial
from statistics import fmean

import pytest

from callbacks import Evaluation
from datamodules import ReplayDataModule
from tests.helpers.toys import (
    ToyTask,
    fit_agent,
    make_small_pixel_agent,
    make_small_playvirtual,
    make_small_state_agent,
)

parametrize_learning = pytest.mark.parametrize("learns", [True, pytest.param(False, marks=pytest.mark.slow)])


def train_and_evaluate(name, steps, make_agent=make_small_playvirtual, **settings):
    data, evaluation = (
        ReplayDataModule(ToyTask(name), steps, warmup=200),
        Evaluation(episodes=200, every=None),
    )
    fit_agent(make_agent(data.spec, **settings), data, evaluation)
    return evaluation.score


@parametrize_learning
def test_playvirtual_on_sac_reaches_the_goal_only_by_learning(learns):
    # The best possible mean return is 11.48, and standing still earns 4.
    score = train_and_evaluate("reach", 2600, learning_rate=1e-3 * learns, discount=0.8)
    assert score > 10 if learns else score < 5


@parametrize_learning
def test_playvirtual_on_rainbow_catches_the_ball_only_by_learning(learns):
    # The best possible mean return is 1, and random actions earn −0.6.
    score = train_and_evaluate(
        "catch",
        2400,
        learning_rate=2e-3 * learns,
        sigma=0.5,
        max_return=1.0,
        atoms=11,
        updates_per_step=1,
        batch_size=32,
    )
    assert score > 0.9 if learns else score < 0


@pytest.mark.parametrize(
    ("method", "steps"), [("sac", 1200), ("mbpo", 400), ("bmpo", 400), ("pets", 400), ("slbo", 400)]
)
def test_each_agent_learns_to_steer_from_states(method, steps):
    data, evaluation = (
        ReplayDataModule(ToyTask("steer"), steps, warmup=100),
        Evaluation(episodes=30, every=steps),
    )
    fit_agent(make_small_state_agent(method, data.spec, passes=40), data, evaluation)
    initial_score, final_score = (fmean(record["returns"]) for record in evaluation.history)
    assert initial_score < 6 and final_score > 10


@pytest.mark.slow
@pytest.mark.parametrize("method", ["sac", "sac_crop", "rad", "curl", "drq", "sac_ae", "enc_dec_inv", "spr"])
def test_each_dmc_baseline_reaches_the_goal(method):
    # Without a fixed landmark, a random shift is indistinguishable from a movement of the blob.
    assert (
        train_and_evaluate(
            "marked" if method == "drq" else "reach",
            2600,
            partial(make_small_pixel_agent, method),
            discount=0.8,
        )
        > 10
    )


@pytest.mark.slow
def test_rad_reaches_the_goal_with_translations_too():
    # Translations are 4 pixels at any image size, which would crop away most of a 20×20 image.
    make_agent = partial(make_small_pixel_agent, "rad_translate")
    assert train_and_evaluate("large", 2600, make_agent, crop_size=80, strides=(4, 2, 2), discount=0.8) > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "schedules"),
    [
        ("rainbow", {}),
        ("spr", {"horizon": 2}),
        ("der", {"target_period": 20, "sigma": 0.5}),
        ("curl", {"target_period": 20, "sigma": 0.5}),
        ("otr", {"target_period": 20, "epsilon_steps": 1000}),
        ("drq", {"epsilon_steps": 1000, "evaluation_epsilon": 0.001}),
        ("drq_eps", {"epsilon_steps": 1000}),
    ],
)
def test_each_atari_baseline_catches_the_ball(method, schedules):
    """``schedules`` shortens the presets' 100,000-step schedules to the toy task, and raises σ₀."""
    settings = {"learning_rate": 2e-3, "max_return": 1.0, "updates_per_step": 1, "batch_size": 32} | schedules
    assert train_and_evaluate("catch", 3000, partial(make_small_pixel_agent, method), **settings) > 0.9
