"""Every relative link in the Markdown files leads to a file, and to a heading if it names one."""

import re
from collections import Counter
from functools import cache

from tests.support.programs import PROJECT

FOLDERS = ("benchmark", "charts", "docs", "examples", "integrations", "kthena", "plugins_builtin", "tests", "tools")


def pages():
    found = [*PROJECT.glob("*.md"), *(page for name in FOLDERS for page in (PROJECT / name).rglob("*.md"))]
    return [page for page in found if not any(part.startswith(".") for part in page.relative_to(PROJECT).parts)]


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


@cache
def anchors(page):
    """As GitHub makes them: a repeated heading gets -1, -2 and so on."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    counts = Counter(re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings)
    return {f"{name}-{repeat}" if repeat else name for name, count in counts.items() for repeat in range(count)}


def broken_links(page):
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        if not target.exists() or (anchor and target.suffix == ".md" and anchor not in anchors(target)):
            yield link


def test_every_link_resolves():
    assert PROJECT / "docs/plugins/preset.md" in pages()
    assert [f"{page.relative_to(PROJECT)}: {link}" for page in pages() for link in broken_links(page)] == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `A` b?\n## A b\n```sh\n# comment\n```\n"
        "[ok](#a-b) [ok](page.md#a-b-1) [ok](https://example.com) [`no`](gone.md) [no](#comment)\n"
    )

    assert list(broken_links(page)) == ["gone.md", "#comment"]
