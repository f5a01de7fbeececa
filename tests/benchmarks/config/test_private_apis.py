"""The private attributes of argparse and jsonargparse that benchmarks.config reads."""

from jsonargparse import ArgumentParser

from benchmarks.config.option_validation import get_option_types


def test_parser_exposes_its_actions_and_their_type_hints():
    parser = ArgumentParser()
    parser.add_argument("--group.count", type=int | None)
    assert get_option_types(parser)["group.count"] == int | None
