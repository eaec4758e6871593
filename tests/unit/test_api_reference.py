"""docs/api.md names every public class with its fields and methods, or links to the section that does."""

import inspect
import re

import pytest

import kthena
import kthena.testing
from tests.support.programs import PROJECT
from tests.support.specs import serving

DOCS = PROJECT / "docs"
EXPORTS = {name: getattr(module, name) for module in (kthena, kthena.testing) for name in module.__all__}
CLASSES = {name: each for name, each in EXPORTS.items() if inspect.isclass(each) and each.__module__ != "builtins"}


def sections(page):
    """Each heading's text, down to the next heading of any level."""
    parts = re.split(r"^#{2,} (.*)\n", (DOCS / page).read_text(), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def linked(text):
    for page, anchor in re.findall(r"\]\(([\w/-]+\.md)#([\w-]+)\)", text):
        by_anchor = {
            re.sub(r"[^\w -]", "", key).lower().replace(" ", "-"): each for key, each in sections(page).items()
        }
        assert anchor in by_anchor, f"{page} has no section #{anchor}"
        yield by_anchor[anchor]


def described(name):
    """The class's own section, or else its row in a table and the sections that the row links to."""
    for heading, text in sections("api.md").items():
        if f"`{name}`" in heading:
            return text
    rows = [line for line in (DOCS / "api.md").read_text().splitlines() if re.match(rf"\| [^|]*`{name}[`(]", line)]
    assert rows, f"docs/api.md has no section or row for {name}"
    return "\n".join([*rows, *linked("\n".join(rows))])


def code_words(text):
    spans = re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    return set(re.findall(r"\w+", " ".join(spans)))


def members(cls):
    """Without those that it inherits from another public class, or from a library."""
    documented = {
        base for each in CLASSES.values() if each is not cls and issubclass(cls, each) for base in each.__mro__
    }
    own = [base for base in cls.__mro__ if base.__module__.startswith("kthena") and base not in documented]
    found = {name for base in own for name in (*vars(base), *inspect.get_annotations(base))}
    return {name for name in found if not name.startswith("_")} - {"model_config", "model_post_init"}


@pytest.mark.parametrize("name", CLASSES)
def test_every_field_and_method_is_documented(name):
    assert members(CLASSES[name]) - code_words(described(name)) == set()


def test_every_export_is_named_and_every_link_leads_somewhere():
    text = (DOCS / "api.md").read_text()

    assert EXPORTS.keys() - code_words(text) == set()
    assert list(linked(text))


def test_the_example_of_settings_passes():
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / "api.md").read_text(), flags=re.DOTALL)
    example = {"__name__": __name__}
    exec(code, example)

    example["test_the_operator_chooses_the_hub"](serving())
