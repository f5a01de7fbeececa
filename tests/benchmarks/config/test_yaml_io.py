"""The YAML 1.2 reader, its limits, and its compatibility with files that PyYAML wrote."""

import random

import pytest
import yaml

from benchmarks.config.loading import read_stored_config
from benchmarks.config.yaml_io import MAX_ALIASED_VALUES, MAX_FILE_BYTES, dump_yaml, load_yaml, parse_yaml
from datamodules.runtime.errors import UserError
from tests.helpers.paths import FORMAT1_FIXTURES

AMBIGUOUS_FRAGMENTS = [
    *"0189_.+-eE:xoyn~=#'\" \n\\é\x85",
    "on",
    "null",
    "true",
    "0o",
    ".inf",
    "2026-01-02",
    ": ",
]


def make_random_value(rng, depth=0):
    def make_string():
        return "".join(rng.choices(AMBIGUOUS_FRAGMENTS, k=rng.randrange(5)))

    match rng.randrange(5 if depth < 3 else 3):
        case 0:
            return rng.choice(
                [None, True, False, 0, -8, 10**12, 1e-5, 1e22, -0.5, float("inf"), rng.random()]
            )
        case 1 | 2:
            return make_string()
        case 3:
            return [make_random_value(rng, depth + 1) for _ in range(rng.randrange(5))]
    return {make_string(): make_random_value(rng, depth + 1) for _ in range(rng.randrange(5))}


def test_scalars_follow_yaml_1_2():
    actual = parse_yaml("[on, No, 1:30, 010, 0o10, 1e-4, 50_000, true, ~, 2026-01-02, a:b-v0]", "test")
    assert repr(actual) == repr(["on", "No", "1:30", 10, 8, 1e-4, 50_000, True, None, "2026-01-02", "a:b-v0"])
    assert parse_yaml(dump_yaml(actual), "test") == actual


def test_merge_key_precedence_is_explicit_keys_then_first_base():
    text = "{a: &a {x: 1, y: 1}, b: &b {y: 2, z: 2}, c: {x: 3, <<: [*a, *b]}}"
    assert parse_yaml(text, "test")["c"] == {"x": 3, "y": 1, "z": 2}


def test_dumped_values_round_trip_and_values_that_pyyaml_stored_are_unchanged():
    rng = random.Random(0)
    for _ in range(60):
        value = [make_random_value(rng) for _ in range(10)] + ["1e-4", "09", "0o7", "-_", "+.5"]
        text = dump_yaml(value)
        for restored in (
            parse_yaml(text, "test"),
            parse_yaml(text, "test", stored=True),
            yaml.safe_load(text),
            parse_yaml(yaml.safe_dump(value, sort_keys=False), "test", stored=True),
        ):
            assert repr(restored) == repr(value)


def test_format1_configs_are_read_and_written_unchanged():
    paths = list(FORMAT1_FIXTURES.glob("finished/**/config.yaml"))
    assert len(paths) == 5
    for path in paths:
        assert dump_yaml(read_stored_config(path)) == path.read_text()


def make_alias_chain(template):
    lines = [f"a{level}: &a{level} {template.replace('*', f'*a{level - 1}')}" for level in range(1, 12)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (make_alias_chain("[*, *, *, *, *, *]"), "limit of 10,000 values"),
        (make_alias_chain("{p: *, q: *, r: *, s: *, t: *}"), "limit of 10,000 values"),
        (make_alias_chain("{<<: [*, *, *, *, *, *]}"), "limit of 10,000 values"),
        (f"[&a {'x' * 10_000}{', *a' * 101}]", "limit of 10,000 values"),
        ("&a [*a]", "an alias contains itself"),
        ("a: &a {<<: *a}", "an alias contains itself"),
        ("[" * 5000, "limit of 32 levels"),
        ("a." * 40 + "b: 1", "limit of 32 levels"),
        ("#" * (MAX_FILE_BYTES + 1), "limit of 1,048,576 bytes"),
        ("1" + "0" * 400, "exceeds 64 bits"),
        ("%YAML 1.7\n---\na: 1", "Malformed YAML"),
        (r'"\UFFFFFFFF"', "Malformed YAML"),
        ("a: 1\n---\nb: 2", "another document"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_oversized_or_malformed_document_is_rejected(text, message, tmp_path):
    (tmp_path / "suite.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_yaml(tmp_path / "suite.yaml")


def test_aliases_expand_up_to_the_limit():
    def parse_aliases(extra_items):
        return parse_yaml(
            f"[&a [&b 0{', 0' * 98}]{', *a' * (MAX_ALIASED_VALUES // 100)}{extra_items}]", "test"
        )

    assert len(parse_aliases("")) == 101
    with pytest.raises(UserError, match="aliases expand"):
        parse_aliases(", *b")
