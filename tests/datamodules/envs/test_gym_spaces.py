"""The supported spaces of a Gymnasium environment, and the conversion of its actions and observations."""

import sys

import cv2
import numpy as np
import pytest
from gymnasium import Space
from gymnasium.spaces import Box, Dict, Discrete, Graph, MultiBinary, MultiDiscrete, Sequence, Tuple

from benchmarks import train
from datamodules import GymTask
from datamodules.runtime.errors import UserError
from tests.helpers.processes import read_result
from tests.helpers.scripted_env import ENV_ID, IMAGE, VECTOR, make_task

PIXELS = np.random.default_rng(0).integers(256, size=IMAGE.shape, dtype=np.uint8)
FLOAT32_MAX = np.finfo(np.float32).max


def get_first_observation(space, value, action_space=VECTOR, **task_options):
    env_options = {"overrides": {"observation": value}, "override_step": 0}
    task = make_task(space, action_space, env_options, **task_options)
    observation, _ = task.make_env(training=True).reset(seed=0)
    assert observation.shape == task.get_spec().observation_shape
    return observation


def get_family(observation_space, action_space=VECTOR, **settings):
    return GymTask.get_family(
        ENV_ID, {"options": make_task(observation_space, action_space).options} | settings
    )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_rescaled_actions_cover_the_box_and_stay_within_its_bounds(dtype):
    rng = np.random.default_rng(0)
    for shape in [(1,), (5,), (2, 3)] * 10:
        low, high = np.sort(rng.normal(size=(2, *shape)) * 10 ** rng.uniform(-2, 3), axis=0).astype(dtype)
        high.flat[1:2] = low.flat[1:2]
        box = Box(low, high, dtype=dtype)
        env = make_task(action_space=box).make_env(training=True)
        env.reset(seed=0)
        for value in -1, 0, 1:
            env.step(np.full(low.size, value, np.float32))
        actions = env.unwrapped.actions
        assert all(box.contains(action) for action in actions)
        tolerance = 2 * np.finfo(dtype).eps * np.abs([low, high]).max()
        np.testing.assert_allclose(
            actions, [low, (low + high.astype(float)) / 2, high], atol=tolerance, rtol=0
        )


@pytest.mark.parametrize(
    "action_space",
    [
        Box(-np.inf, 1, (2,)),
        Box(-FLOAT32_MAX, FLOAT32_MAX, (2,)),
        Box(0, float(FLOAT32_MAX), (2,), np.float64),
        Box(-sys.maxsize, sys.maxsize, (2,), np.float64),
        Box(-65504, 65504, (2,), np.float16),
        Box(-1, 1, (0,)),
        Box(0, 5, (2,), np.int64),
        MultiDiscrete([2, 3]),
        Dict(arm=VECTOR),
    ],
)
def test_unsupported_action_space_is_rejected(action_space):
    with pytest.raises(UserError, match="Scripted-v0's actions must be Discrete or a bounded Box"):
        get_family(IMAGE, action_space)


@pytest.mark.parametrize(
    ("space", "settings", "message"),
    [
        (Sequence(VECTOR), {}, "fixed, nonzero size, not Sequence"),
        (Tuple([VECTOR, Graph(VECTOR, None)]), {}, "fixed, nonzero size.*env.observation_key"),
        (Box(0, 1, (0,)), {}, "fixed, nonzero size"),
        (Space(), {}, "fixed, nonzero size"),
        (None, {}, "must set observation_space"),
        (Box(-np.inf, np.inf, (3, 40, 48)), {}, "needs finite bounds.*env.flatten"),
        (Dict(arm=VECTOR, eyes=Tuple([IMAGE, IMAGE])), {}, "under eyes.0, eyes.1.*env.observation_key"),
        (Dict(arm=VECTOR, eye=IMAGE), {"observation_key": "ear"}, "'ear'. Its keys are arm, eye"),
        (IMAGE, {"observation_key": "eye"}, "not a Dict or a Tuple"),
    ],
)
def test_unsupported_observation_space_is_rejected_with_a_one_line_error(space, settings, message):
    with pytest.raises(UserError, match=message) as error:
        get_family(space, **settings)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("space", "value", "key"),
    [
        (IMAGE, PIXELS, None),
        (IMAGE, PIXELS.astype(np.int64), None),
        (Box(0, 255, (3, 40, 48), np.uint8), PIXELS.transpose(2, 0, 1), None),
        (Box(0, 255, (1, 40, 48, 3), np.uint8), PIXELS[None], None),
        (Box(0, 1, IMAGE.shape), np.float32(PIXELS / 255), None),
        (Box(-1, 1, (3, 40, 48), np.float64), PIXELS.transpose(2, 0, 1) / 127.5 - 1, None),
        (Box(0, 255, IMAGE.shape, np.int32), PIXELS.astype(np.int32), None),
        (Box(0, 65535, IMAGE.shape, np.uint16), PIXELS.astype(np.uint16) * 257, None),
        (Dict(log=Sequence(VECTOR), eye=IMAGE), {"eye": PIXELS}, "eye"),
        (Tuple([VECTOR, IMAGE]), (None, PIXELS), 1),
        (Dict(head=Dict(eye=IMAGE)), {"head": {"eye": PIXELS}}, "head.eye"),
    ],
)
def test_every_encoding_of_an_image_gives_the_same_frames(space, value, key):
    frame = cv2.resize(PIXELS, (30, 30), interpolation=cv2.INTER_AREA)
    assert get_family(space, observation_key=key) == "dmc"
    actual = get_first_observation(space, value, image_size=30, observation_key=key)
    np.testing.assert_array_equal(actual, np.tile(frame.transpose(2, 0, 1), (3, 1, 1)), strict=True)

    assert get_family(space, Discrete(2), observation_key=key) == "atari"
    actual = get_first_observation(space, value, Discrete(2), image_size=30, observation_key=key)
    np.testing.assert_array_equal(
        actual, np.stack([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY)] * 4), strict=True
    )


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("channel_count", [1, 2, 4, 9, 12])
def test_other_channel_counts_are_kept_in_order(channel_count, channels_first):
    channels = np.random.default_rng(0).integers(256, size=(channel_count, 10, 10), dtype=np.uint8)
    value = channels if channels_first else channels.transpose(1, 2, 0)
    actual = get_first_observation(Box(0, 255, value.shape, np.uint8), value, image_size=7, frame_stack=1)
    np.testing.assert_array_equal(
        actual, [cv2.resize(channel, (7, 7), interpolation=cv2.INTER_AREA) for channel in channels]
    )


def test_float_matrix_is_an_image_only_if_large_and_bounded():
    assert get_family(Box(0, 1, (40, 48))) == "dmc"
    for space in Box(0, 1, (5, 48)), Box(-np.inf, np.inf, (40, 48)), Box(-1, 1, (4, 5, 3)):
        assert get_family(space) == "mujoco"


def test_nested_observation_is_flattened_to_a_state():
    space = Tuple([Discrete(3, start=1), MultiDiscrete([2, 2], np.int8), MultiBinary(2), Box(0, 1, (1,))])
    actual = get_first_observation(space, (2, np.array([1, 0]), [0, 1], 7.5))
    np.testing.assert_array_equal(actual, np.float32([0, 1, 0, 0, 1, 1, 0, 0, 1, 7.5]), strict=True)


def test_flatten_option_turns_an_image_into_a_state():
    space = Dict(arm=VECTOR, eye=IMAGE)
    assert get_family(space, flatten=True) == "mujoco"
    actual = get_first_observation(space, {"arm": np.ones(3), "eye": PIXELS}, flatten=True)
    np.testing.assert_array_equal(actual, [1, 1, 1, *PIXELS.flat])


def test_pixel_method_trains_on_the_named_entry_of_a_dict(tmp_path):
    arguments = [
        *(
            "--task=tests.helpers.scripted_env:ScriptedDict-v0",
            "--method=drq",
            "--steps=16",
            "--data.warmup=14",
        ),
        *("--env.image_size=20", "--model.crop_size=20", "--model.batch_size=2", "--model.hidden_dim=8"),
        *("--evaluation.episodes=1", "--logging.wandb=false", f"--out={tmp_path}"),
    ]
    with pytest.raises(UserError, match=r"image under eye.*env\.observation_key"):
        train.main(arguments)
    assert not list(tmp_path.iterdir())
    assert train.main([*arguments, "--env.observation_key=eye"]) == 0
    record = read_result(next(tmp_path.glob("drq/*/seed1")))
    assert (record["score"], record["updates"]) == (12, 2)
