"""Invalid searches are rejected before anything is written, and valid spaces are sampled as declared."""

import pytest

from benchmarks import run, tune
from benchmarks.config.command_line import parse_command_line
from benchmarks.tuning.probing import convert_to_float_ranges, probe_space
from benchmarks.tuning.search import load_search
from benchmarks.tuning.space import Range, apply_parameters
from datamodules.runtime.errors import UserError
from tests.helpers.searches import write_search

VALID_SPACE = {"model.tau": [0.1, 0.2]}


@pytest.mark.parametrize(
    ("space", "arguments", "expected_message"),
    [
        ({}, [], "search.space must map options"),
        ({"model.learnig_rate": [0.1]}, [], "Did you mean 'model.learning_rate'"),
        ({"model.tau": 0.1}, [], "model.tau must be a non-empty list of choices, or a range"),
        ({"model.tau": []}, [], "non-empty list"),
        ({"model.tau": {"low": 0.1, "hihg": 0.2}}, [], "Did you mean 'high'"),
        ({"model.tau": {"low": 0.1}}, [], "high must be a finite number, not null"),
        ({"model.tau": {"low": 0.1, "high": float("inf")}}, [], "high must be a finite number"),
        ({"model.tau": {"low": 0.2, "high": 0.1}}, [], "low < high"),
        ({"model.tau": {"low": 0, "high": 1, "log": True}}, [], "low must be positive"),
        ({"model.tau": {"low": 0.1, "high": 1.5}}, [], "invalid at 1.5: tau must be between 0 and 1"),
        ({"model.batch_size": {"low": 1.5, "high": 8}}, [], "batch_size must be int"),
        ({"model.batch_size": {"low": 1, "high": 8, "step": 2}}, [], "step=2 must divide"),
        ({"model.batch_size": [8, "large"]}, [], "invalid at large"),
        ({"data.warmup": [10, 50]}, [], "invalid at 50: steps=40 leaves no agent step"),
        ({"seed": [1, 2]}, [], "cannot vary 'seed'"),
        ({"steps": [40, 80]}, [], "cannot vary 'steps'"),
        (VALID_SPACE, ["--search.trails=3"], "Did you mean 'search.trials'"),
        (VALID_SPACE, ["--search.trials=0"], "search.trials must be between 1 and"),
        (VALID_SPACE, ["--search.prune=1"], "search.prune must be bool"),
        (VALID_SPACE, ["--search=false"], "has no search section"),
        (VALID_SPACE, ["--model.tau=0.3"], "The search varies model.tau"),
        (VALID_SPACE, ["--model.discont=0.3"], "^Unknown option .* Did you mean 'model.discount'"),
        (VALID_SPACE, ["--methods=[sac,mbpo]"], "A search tunes one method"),
    ],
)
def test_invalid_search_is_rejected(space, arguments, expected_message, tmp_path):
    with pytest.raises(UserError, match=expected_message):
        tune.main([*write_search(tmp_path, space), *arguments])
    assert not (tmp_path / "out").exists()


def test_integer_bounds_of_a_float_option_give_a_float_range(tmp_path):
    space = {"model": {"tau": {"low": 0, "high": 1}, "batch_size": {"low": 4, "high": 8}}}
    search = load_search(parse_command_line(write_search(tmp_path, space)))
    search = convert_to_float_ranges(search, probe_space(search).float_keys)
    assert search.space == {"model.batch_size": Range(4, 8), "model.tau": Range(0, 1)}
    assert [dimension.is_integer for dimension in search.space.values()] == [True, False]


def test_parameter_can_index_a_list():
    settings = {"model": {"filters": [8, 16], "tau": 0.1}}
    assert apply_parameters(settings, {"model.filters.1": 4}) == {"model": {"filters": [8, 4], "tau": 0.1}}
    assert settings["model"]["filters"] == [8, 16]
    with pytest.raises(UserError, match="2 item"):
        apply_parameters(settings, {"model.filters.2": 4})


def test_run_rejects_a_search_unless_it_is_disabled(tmp_path, capsys):
    arguments = [*write_search(tmp_path, VALID_SPACE), "--dry_run"]
    with pytest.raises(UserError, match="roundtrip tune"):
        run.main(arguments)
    assert run.main([*arguments, "--search=false"]) == 0
    assert "0 of 1 runs" in capsys.readouterr().out
