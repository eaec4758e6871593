"""Go-style flags in a container's `command` and `args`: one or two dashes, and `--flag value` or `--flag=value`."""

from collections.abc import Collection

from plugins_builtin.routing.objects import Object


def _name(word: str) -> str | None:
    return word.lstrip("-").partition("=")[0] if word.startswith("-") else None


def has_flag(container: Object, name: str) -> bool:
    return any(_name(word) == name for key in ("command", "args") for word in container.get(key, ()))


def switch(container: Object, name: str) -> bool | None:
    """A boolean flag's value, or `None` if it is not there. The last one counts."""
    found = [word for key in ("command", "args") for word in container.get(key, ()) if _name(word) == name]
    return found[-1].partition("=")[2].lower() not in ("false", "f", "0") if found else None


def add_flag(container: Object, name: str, *value: str) -> None:
    """Adds it unless the author has."""
    if not has_flag(container, name):
        container["args"] = [*container.get("args", ()), f"--{name}", *value]


def take_flags(container: Object, names: Collection[str]) -> tuple[str, str] | None:
    """Removes these flags, which take a value, and returns the last one that had one."""
    found = None
    in_command = len(container.get("command", ()))
    # A flag that ends the command has its value in the arguments.
    words = enumerate([*container.get("command", ()), *container.get("args", ())])
    kept: dict[str, list[str]] = {"command": [], "args": []}
    for position, word in words:
        name = _name(word)
        if name is None or name not in names:
            kept["command" if position < in_command else "args"].append(word)
        elif value := (word.partition("=")[2] if "=" in word else next(words, (0, ""))[1]):
            found = name, value
    container.update(kept)
    return found
