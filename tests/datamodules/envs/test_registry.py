"""Resolution of task names."""

import pytest

from datamodules import AtariTask, GymTask
from datamodules.envs.registry import find_benchmark_task, find_task
from datamodules.runtime.errors import UserError


@pytest.mark.parametrize(
    ("query", "name"),
    [
        *(
            (query, "kung_fu_master")
            for query in ("KungFuMaster", "kung-fu-master", "Kung Fu Master", "ALE/KungFuMaster-v5")
        ),
        ("MsPacmanNoFrameskip-v4", "ms_pacman"),
        ("Q*bert", "qbert"),
        ("james_bond", "jamesbond"),
        ("Ball-In-Cup/catch", "ball_in_cup-catch"),
    ],
)
def test_task_lookup_ignores_case_punctuation_and_gymnasium_affixes(query, name):
    assert find_task(query)[1] == name


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("Blackjack-v1", (GymTask, "Blackjack-v1")),
        ("blackjack-v1", (GymTask, "Blackjack-v1")),
        ("ms:Pacman-v0", (GymTask, "ms:Pacman-v0")),
        ("Blackjack", (AtariTask, "blackjack")),
        ("ALE/Blackjack-v5", (AtariTask, "blackjack")),
        ("Pong-v4", (AtariTask, "pong")),
    ],
)
def test_gymnasium_id_takes_precedence_over_a_rom_of_the_same_name(query, expected):
    assert find_task(query) == expected
    assert (find_benchmark_task(query) is None) == (expected[0] is GymTask)


@pytest.mark.parametrize(
    ("typo", "name"), [("KungFuMastr", "kung_fu_master"), ("cartpole-swingp", "cartpole-swingup")]
)
def test_unknown_task_error_suggests_the_closest_name(typo, name):
    with pytest.raises(UserError, match=f"Did you mean '{name}'"):
        find_task(typo)
