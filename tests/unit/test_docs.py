"""Links, anchors and source paths in the Markdown files."""

import re

import pytest
from markdown_it import MarkdownIt

from commands import REPO_ROOT

README = REPO_ROOT / "README.md"
DOC_PAGES = sorted((REPO_ROOT / "docs").glob("*.md"))


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def list_inline_tokens(page):
    return [child for token in parse_page(page) for child in token.children or ()]


def list_local_links(page):
    tokens = list_inline_tokens(page)
    targets = (token.attrGet("href") or token.attrGet("src") for token in tokens)
    return [target for target in targets if target and "://" not in target]


def list_anchors(page):
    """Return the anchors that GitHub derives from the headings of `page`."""
    tokens = parse_page(page)
    headings = (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open")
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize(
    "page", [README, REPO_ROOT / "CHANGELOG.md", *DOC_PAGES], ids=lambda page: page.name
)
def test_links_and_anchors_resolve(page):
    for link in list_local_links(page):
        relative_path, _, anchor = link.partition("#")
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), link
        assert not anchor or anchor in list_anchors(target), link


def test_readme_links_to_every_page():
    linked_pages = {REPO_ROOT / link for link in list_local_links(README) if link.endswith(".md")}
    assert linked_pages == {*DOC_PAGES, REPO_ROOT / "CHANGELOG.md"}


@pytest.mark.parametrize("name", ["architecture.md", "development.md"])
def test_source_paths_in_developer_pages_exist(name):
    tokens = list_inline_tokens(REPO_ROOT / "docs" / name)
    spans = [token.content for token in tokens if token.type == "code_inline"]
    paths = [span for span in spans if re.fullmatch(r"[\w/]+\.py", span)]
    roots = REPO_ROOT, REPO_ROOT / "selfkd_plugin"
    assert paths
    assert [path for path in paths if not any((root / path).exists() for root in roots)] == []
