"""The option reference is current and complete, and the relative links of the manual resolve."""

import re
from pathlib import Path

import pytest

from scripts import generate_options
from tests.helpers.paths import REPOSITORY_ROOT

PAGE_PATHS = sorted([*REPOSITORY_ROOT.glob("*.md"), *REPOSITORY_ROOT.glob("docs/*.md")])
PAGE_PATHS = [path for path in PAGE_PATHS if path.name != "gpu-check.md"]  # the output of scripts/gpu-check


def read_prose(page_path: Path) -> str:
    """Return the text of ``page_path`` without its fenced code blocks."""
    return re.sub(r"(?ms)^```.*?^```", "", page_path.read_text(encoding="utf-8"))


def list_anchors(page_path: Path) -> list[str]:
    """Return the anchors that GitHub generates for the headings of ``page_path``."""
    headings = re.findall(r"(?m)^#+ (.+)$", read_prose(page_path))
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def find_broken_links(page_path: Path) -> list[str]:
    """Return the relative links in ``page_path`` whose file or anchor does not exist."""
    broken_links = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(page_path)):
        relative_path, _, anchor = link.partition("#")
        target_path = page_path.parent / relative_path if relative_path else page_path
        if not target_path.exists() or (anchor and anchor not in list_anchors(target_path)):
            broken_links.append(link)
    return broken_links


def test_option_reference_is_up_to_date():
    stored_page = generate_options.OUTPUT_PATH.read_text(encoding="utf-8")
    assert stored_page == generate_options.generate_page(), "Run python -m scripts.generate_options."


def test_every_option_has_a_description():
    undocumented_options = [
        f"{cls.__name__}.{option.name}"
        for cls in generate_options.find_agents() + generate_options.find_objectives()
        for option in generate_options.list_options(cls)
        if not option.description
    ]
    assert undocumented_options == []


@pytest.mark.parametrize("page_path", PAGE_PATHS, ids=lambda path: path.name)
def test_relative_links_resolve(page_path):
    assert find_broken_links(page_path) == []


def test_link_check_detects_missing_files_and_anchors(tmp_path):
    page_path = tmp_path / "page.md"
    page_path.write_text(
        "# W&B setup\n```\n# comment\n```\n"
        "[a](#wb-setup) [b](page.md) [c](https://example.org) [d](missing.md) [e](page.md#comment)"
    )
    assert find_broken_links(page_path) == ["missing.md", "page.md#comment"]
