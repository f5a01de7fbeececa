"""LinearSchedule, on the host and on tensors."""

import pytest
import torch

from datamodules.runtime.errors import UserError
from modules.core.schedules import LinearSchedule


@pytest.mark.parametrize(("position", "expected"), [(0, 1), (10, 1), (15, 0.75), (30, 0), (99, 0)])
def test_value_is_clamped_and_equal_for_tensors(position, expected):
    schedule = LinearSchedule(10, 30, 1, 0)
    assert schedule.get_value(position) == schedule.get_value(torch.tensor(position)).item() == expected


def test_number_is_a_constant_schedule():
    assert [LinearSchedule.from_setting("beta", 0.3).get_value(epoch) for epoch in (0, 1, 50)] == [0.3] * 3


@pytest.mark.parametrize("setting", [(5, 5, 1, 2), (0, 1, -1, 2), -1])
def test_invalid_setting_is_rejected_by_name(setting):
    with pytest.raises(UserError, match="beta must be"):
        LinearSchedule.from_setting("beta", setting)
