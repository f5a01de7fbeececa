"""The strip of real and predicted frames."""

import numpy as np
import pytest
import torch

from benchmarks.analysis.frame_figure import draw_frame_rollouts, select_columns
from benchmarks.analysis.rollout_figure import write_rollout_figure
from datamodules.runtime.errors import UserError
from modules import StateSAC
from modules.world.frame_rollouts import FrameRollouts
from tests.helpers.stored_policies import make_policy


def make_rollouts(frame_count, context_length, channel_count=3):
    """Real frame t is filled with 4·t, and its prediction with 3·t."""
    times = torch.arange(frame_count, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, channel_count, 6, 4)
    return FrameRollouts(4 * times, 3 * times, context_length)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_each_column_holds_one_step_and_the_curves_hold_the_errors(channel_count):
    *frame_axes, error_axes = draw_frame_rollouts(make_rollouts(20, 5, channel_count)).axes
    times = np.array([3, 4, 5, 7, 9, 11, 13, 15, 17, 19])
    values = np.array([axes.images[0].get_array().mean() for axes in frame_axes]).reshape(3, -1)
    assert values.tolist() == [list(4 * times), list(3 * times), list(times)]
    assert [axes.get_xlabel() for axes in frame_axes[20:24]] == ["Context", "Context", "+1", "+3"]
    model_line, constant_line = error_axes.lines
    assert model_line.get_xydata().tolist() == [[time - 4, time] for time in range(20)]
    assert constant_line.get_xydata().tolist() == [[depth, 4 * depth] for depth in range(16)]


@pytest.mark.parametrize(
    ("frame_count", "context_length", "expected"), [(3, 1, [0, 1, 2]), (3, 3, [1, 2]), (2, 0, [0, 1])]
)
def test_short_rollouts_are_drawn(frame_count, context_length, expected):
    assert select_columns(frame_count, context_length) == expected
    assert len(draw_frame_rollouts(make_rollouts(frame_count, context_length)).axes) == 3 * len(expected) + 1


def test_float_frames_are_rejected():
    rollouts = make_rollouts(4, 1)
    with pytest.raises(UserError, match=r"two uint8 tensors.*float32"):
        draw_frame_rollouts(rollouts._replace(predicted_frames=rollouts.predicted_frames / 255))


def test_an_agent_that_predicts_frames_gets_the_strip(tmp_path):
    class FrameAgent(StateSAC):
        def predict_rollouts(self, observations, actions, rng):
            return make_rollouts(3, 1)

    policy = make_policy(FrameAgent, "CountingEpisode-v0", options={"ending": "terminated"})
    write_rollout_figure(tmp_path / "frames.svg", policy, policy.task, seed=0)
    assert (tmp_path / "frames.svg").read_text().count("<image") == 9
