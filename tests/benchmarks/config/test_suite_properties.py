"""Seeded property and fuzz tests of suite loading."""

import json
import random

import pytest

from benchmarks.config.lightning_cli import validate_configs
from datamodules.runtime.errors import UserError
from tests.helpers.suites import load_suite_text

# No value equals a default or the value of another entry, so an entry that is applied changes a run.
RUN_ENTRIES = [
    (["model", "tau"], 0.25),
    (["model", "hidden_dim"], 12),
    (["data", "warmup"], 50),
    (["evaluation", "episodes"], 3),
    (["steps"], 800),
    (["threads"], 2),
]
RESTRICTED_ENTRIES = [
    (["seed"], 5),
    (["task"], "hopper"),
    (["method"], "mbpo"),
    (["variant"], "name"),
    (["out"], "other_directory"),
    (["workers"], 3),
    (["slurm", "partition"], "gpu"),
    (["paper_scale"], True),
    (["data", "steps"], 600),
    (["data", "seed"], 6),
    (["env", "name"], "ant"),
    (["model", "unknown"], 1),
    (["config"], "other.yaml"),
]
SECTIONS = [[], [], ["grid"], ["variants", "first"], ["only", "mujoco"], ["only", "pendulum"]]


def render_entry(path, value, rng):
    """Return a top-level key and value for ``path``, with a random choice of nested and dotted keys."""
    *parents, key = path
    for index, parent in reversed(list(enumerate(parents))):
        is_nested_name = index == 0 and parent in ("variants", "only") and "." in key  # would be one name
        key, value = (
            (f"{parent}.{key}", value) if is_nested_name or rng.random() < 0.5 else (parent, {key: value})
        )
    return (key.capitalize() if rng.random() < 0.2 else key), value


def test_every_key_changes_a_run_or_is_rejected(tmp_path):
    def describe_suite(entries):
        lines = [f"{key}: {json.dumps(value)}" for key, value in entries]
        suite = load_suite_text(tmp_path, "\n".join(["tasks: pendulum", "methods: sac", *lines]))
        # Names are excluded, so a key that only renames a run does not count as applied.
        configs = [
            run.settings | {"variant": None} for run in validate_configs(suite.run_configs, workers=None)
        ]
        return configs, suite.seeds, suite.output_directory, suite.workers, suite.slurm, suite.paper_scale

    rng, applied_count, rejected_count = random.Random(0), 0, 0
    for path, value in (RUN_ENTRIES + RESTRICTED_ENTRIES) * 4:
        other_path, other_value = rng.choice([entry for entry in RUN_ENTRIES if entry[0] != path])
        other_section, section = rng.choice(SECTIONS), rng.choice(SECTIONS)
        context = [render_entry(other_section + other_path, other_value, rng)]
        entry = render_entry(section + path, value, rng)
        try:
            with_entry = describe_suite([*context, entry])
        except UserError as error:
            assert (path, value) not in RUN_ENTRIES or entry[0] == context[0][0], error
            rejected_count += 1
        else:
            assert with_entry != describe_suite(context), entry
            applied_count += 1
    assert applied_count > 20 and rejected_count > 20


VALID_SUITE = b"""tasks: [pendulum, hopper]
methods: [sac]
seeds: [1, 2]
out: runs/study
slurm: {time: 5}
model: &model {tau: 1e-2}
only: {mujoco/sac: {<<: {steps: 8000}, model: *model}}
variants:
  small: {model.hidden_dim: 8}
  other: {method: mbpo}
grid.model.discount: [0.9]
"""
YAML_TOKENS = [
    *b"[ ] { } , : . / ? - # ' \" \n \t \xff \0 | *model &x << !!set !!int ~ true -1 .nan {} [] 0x".split(
        b" "
    )
]
REPLACEMENT_VALUES = [
    None,
    True,
    -1,
    0.5,
    "",
    "a\0",
    "~?",
    "all",
    [],
    {},
    [[]],
    [None],
    [{"a": 1}],
    {"": 1},
    {"a": {}},
]


def mutate_text(rng):
    start = rng.randrange(len(VALID_SUITE))
    return VALID_SUITE[:start] + rng.choice(YAML_TOKENS) + VALID_SUITE[start + rng.randrange(6) :]


def mutate_structure(rng):
    keys = [
        "tasks",
        "method",
        "seeds",
        "out",
        "workers",
        "slurm",
        "grid",
        "only",
        "variants",
        "model",
        "env",
        "agent",
    ]
    subkeys = ["", "", ".sac", ".model", ".model.tau", ".sac.method", ".sac.env", ".options", ".", ".x.agent"]
    entries = {
        rng.choice(keys) + rng.choice(subkeys): rng.choice(REPLACEMENT_VALUES)
        for _ in range(rng.randint(1, 2))
    }
    return json.dumps({"tasks": rng.choice(["pendulum", "Pendulum-v1"]), "methods": "sac"} | entries)


@pytest.mark.parametrize("mutate", [mutate_text, mutate_structure])
@pytest.mark.parametrize("case_count", [200, pytest.param(4000, marks=pytest.mark.slow)])
def test_mutated_suite_loads_or_raises_user_error(mutate, case_count, tmp_path):
    rng, loaded_count = random.Random(case_count), 0
    for _ in range(case_count):
        text = mutate(rng)
        try:
            assert validate_configs(load_suite_text(tmp_path, text).run_configs[:1], workers=None)
            loaded_count += 1
        except UserError:
            pass
        except Exception as error:
            error.add_note(f"Suite: {text!r}")
            raise
    assert 0 < loaded_count < case_count
