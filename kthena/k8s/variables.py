"""`$(NAME)` as the kubelet reads it. In an `env` value it stands only for a variable that is listed earlier."""

import re
from collections import Counter

from kthena.k8s.objects import Object

# `$$` is an escaped `$`. An unclosed reference takes the rest of the text, so that the scan is linear.
_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)(\))?")


def references(text: object) -> list[str]:
    """The names that the kubelet would look up."""
    if not (isinstance(text, str) and "$(" in text):
        return []
    return [name for name, closed in _REFERENCE.findall(text) if closed]


def define_before_use(env: list[Object], name: str) -> None:
    """Moves a variable ahead of the first value that refers to it, together with those that it is made from.

    Nothing moves if that would change a value that expands already: in a cycle, or where a name is listed twice.
    """
    use = next((index for index, entry in enumerate(env) if name in references(entry.get("value"))), None)
    if use is None:
        return
    names = [str(entry.get("name")) for entry in env]
    needed, moving = {name}, set[int]()
    for index in reversed(range(use, len(env))):
        if names[index] in needed:
            moving.add(index)
            needed.update(references(env[index].get("value")))
    listings = Counter(names)
    if use not in moving and all(listings[names[index]] == 1 for index in moving):
        env[use:] = [env[index] for index in sorted(range(use, len(env)), key=lambda index: index not in moving)]
