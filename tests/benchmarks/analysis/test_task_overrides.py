"""``evaluate --task`` and ``--env.*``."""

import re
import shlex
import shutil

import pytest

from benchmarks import evaluate
from benchmarks.analysis.task_overrides import describe_differences, override_task
from datamodules import DMCTask, GymTask
from datamodules.runtime.errors import UserError
from tests.helpers.processes import snapshot_directory
from tests.helpers.stored_policies import get_stored_run


def test_changed_environment_is_reported_and_the_run_is_not_modified(tmp_path, capsys):
    run = shutil.copytree(get_stored_run("slbo/pendulum"), tmp_path / "run")
    expected_files = snapshot_directory(run)

    def run_evaluation(options):
        assert evaluate.main([str(run), *options.split()]) == 0
        output = capsys.readouterr().out
        return re.search(r"Scored (\S+)", output)[1], output

    score, output = run_evaluation("--task Pendulum")
    assert "differs" not in output
    assert run_evaluation("--task Pendulum-v1")[0] == score
    other_score, output = run_evaluation("--task Pendulum-v1 --env.options.g 2")
    assert other_score != score and snapshot_directory(run) == expected_files
    assert (
        'differs from the run\'s: task is "Pendulum-v1" instead of "pendulum"; env.options.g is 2.' in output
    )


def test_sibling_task_inherits_the_options_but_not_the_default_camera():
    task = DMCTask("walker-walk", action_repeat=2, image_size=40, camera=0)
    assert override_task(task, "walker-run", {"camera": 1}) == DMCTask("walker-run", 2, 40, camera=1)
    assert override_task(task, "quadruped-run", {}).camera == 2
    assert describe_differences(override_task(task, None, {"camera": 1}), task) == [
        "env.camera is 1 instead of 0"
    ]


def test_constructor_options_are_merged_and_can_be_cleared():
    task = GymTask("Pendulum-v1", options={"g": 3.0, "render_mode": "rgb_array"})
    assert override_task(task, None, {"options": {"g": 5}}).options == {"g": 5, "render_mode": "rgb_array"}
    assert describe_differences(override_task(task, None, {"options": None}), task) == ["env.options is null"]


@pytest.mark.parametrize(
    ("run", "options", "message"),
    [
        ("bmpo/hopper", "--task walker2d", "needs states of size 11 and 3 .* walker2d has states of size 17"),
        ("bmpo/hopper", "--task hoper", "Did you mean 'hopper'"),
        ("bmpo/hopper", "--env.gravity 1", "hopper has no option env.gravity"),
        ("bmpo/hopper", "--env 1", "env must be a mapping"),
        ("bmpo/hopper", "--episode 1", "Did you mean 'episodes'"),
        ("bmpo/hopper", "--config configs/smoke.yaml", "Unknown option 'config'"),
        ("playvirtual/breakout", "--task pong", r"4 discrete action\(s\), but pong has .* 6 discrete"),
        ("playvirtual/breakout", "--env.max_steps many", 'env.max_steps must be int, not "many"'),
        ("playvirtual/breakout", "--env.max_steps null", "env.max_steps cannot be null"),
        ("playvirtual/cartpole-swingup", "--env.image_size 24", r"\(3, 20, 20\) .* \(3, 24, 24\)"),
        ("playvirtual/cartpole-swingup", "--env.camera 7", "camera must be between 0 and 1"),
        ("slbo/pendulum", "--task Pendulum-v1 --env.options.mass 2", "Cannot make Pendulum-v1"),
    ],
)
def test_invalid_environment_is_refused(run, options, message):
    with pytest.raises(UserError, match=message):
        evaluate.main([get_stored_run(run), *shlex.split(options)])
