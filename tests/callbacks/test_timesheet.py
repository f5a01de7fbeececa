"""Time by phase, and the lifetime of the active timer."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

import pytest
from lightning.pytorch.callbacks import LambdaCallback

from callbacks import Timesheet
from datamodules import ReplayDataModule
from datamodules.runtime.profiling import PhaseTimer, time_phase
from tests.helpers.toys import ToyTask, fit_agent, make_small_state_agent


@time_phase("refits")
def run_timed_function():
    pass


def test_phases_sum_to_the_elapsed_time_across_a_resume(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])

    def simulate_fit(state):
        timesheet = Timesheet()
        timesheet.load_state_dict(state)
        clock[0] += 1
        timesheet.on_train_start()
        for outer_phase in "simulation", "evaluation":
            with time_phase(outer_phase):
                clock[0] += 2
                with time_phase("rendering"):
                    clock[0] += 4
        clock[0] += 8
        timesheet.teardown()
        return timesheet.state_dict()

    first_state = simulate_fit({})
    assert first_state == {"start-up": 1, "simulation": 2, "rendering": 4, "evaluation": 6, "other": 8}
    assert simulate_fit(first_state) == {phase: 2 * seconds for phase, seconds in first_state.items()}


@pytest.mark.parametrize("raises", [False, True])
def test_timer_is_deactivated_when_fit_ends(raises):
    def raise_if_requested(*_):
        with time_phase("saving"):
            if raises:
                raise ZeroDivisionError

    timesheet, datamodule = Timesheet(), ReplayDataModule(ToyTask("steer"), steps=4, warmup=2)
    agent = make_small_state_agent("sac", datamodule.spec)
    with PhaseTimer().activate() as outer_timer:
        with suppress(ZeroDivisionError):
            fit_agent(agent, datamodule, timesheet, LambdaCallback(on_train_end=raise_if_requested))
        run_timed_function()
    assert timesheet.timer.seconds.keys() >= {"simulation", "acting", "updates", "saving"}
    assert "refits" not in timesheet.timer.seconds
    assert outer_timer.seconds.keys() == {"refits"}


def test_timesheets_in_concurrent_threads_are_independent():
    barrier = Barrier(2, timeout=30)

    def record_phase(phase):
        timesheet = Timesheet()
        timesheet.on_train_start()
        barrier.wait()
        with time_phase(phase):
            barrier.wait()
        timesheet.teardown()
        return list(timesheet.timer.seconds)

    with ThreadPoolExecutor(2) as executor:
        assert list(executor.map(record_phase, ["evaluation", "updates"])) == [["evaluation"], ["updates"]]


def test_time_phase_does_not_read_the_clock_without_an_active_timer(monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(time, "perf_counter")
        run_timed_function()
