"""Errors that name their place and their cause."""

import difflib
import re
import typing
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from pydantic import BaseModel, ValidationError

from kthena.k8s.objects import Path, format_path

_TYPE_NAMES = {str: "a string", int: "a whole number", bool: "true or false", list: "a list", dict: "a mapping"}
_EXPECTED_TYPES = {
    "string_type": str,
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), int),
    **dict.fromkeys(("bool_type", "bool_parsing"), bool),
    **dict.fromkeys(("list_type", "tuple_type", "set_type", "frozen_set_type"), list),
    **dict.fromkeys(("dict_type", "model_type", "model_attributes_type"), dict),
}


class UserError(Exception):
    """A mistake that the user can mend. Commands print it without a traceback."""


@dataclass(frozen=True, slots=True)
class Problem:
    """Something wrong in a manifest: a field path such as `spec.replicas`, and what to change."""

    path: str
    message: str
    warning: bool = field(default=False, kw_only=True)
    """It is surely a mistake, but the spec stays valid."""

    def __str__(self) -> str:
        return f"{self.path}: {self.message}" if self.path else self.message


def located(problem: Problem, entry: str) -> Problem:
    """A plugin's problem with its whole path, where `entry` is the path of that plugin's entry."""
    is_own = problem.path.partition(".")[0] in ("", "config", "scope")
    return replace(problem, path=f"{entry}.{problem.path}".rstrip(".")) if is_own else problem


def one_line(text: str, limit: int) -> str:
    """At most `limit` printable characters."""
    line = "".join(letter if letter.isprintable() else " " for letter in text[: limit + 1])
    return line if len(line) <= limit else f"{line[: limit - 3]}..."


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence ending that offers the nearest valid name, or failing that a few valid ones."""
    by_lower = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower()[:100], by_lower, n=1, cutoff=0.6)
    if nearest:
        return f"; did you mean {by_lower[nearest[0]]!r}?"
    return f"; expected one of: {', '.join(sorted(by_lower.values()))}" if 0 < len(by_lower) <= 24 else ""


def type_advice(expected: type, value: object) -> str:
    """What to say about a value of another type, with the usual cause in YAML."""
    message = f"must be {_TYPE_NAMES[expected]}"
    if value is None:
        return f"{message}, but is empty"
    if expected is str and isinstance(value, int | float):
        return f"{message}; put it in quotes"
    if expected is str and isinstance(value, dict) and len(value) == 1:
        return f"{message}; put it in quotes if it holds ': '"
    if isinstance(value, str) and (
        (expected is int and re.fullmatch(r"-?[0-9]+", value))
        or (expected is bool and value.lower() in ("true", "false"))
    ):
        return f"{message}; remove the quotes"
    return f"{message}; start each item with '- '" if expected is list and isinstance(value, dict) else message


def model_problems(error: ValidationError, model: type[BaseModel], prefix: Path = ()) -> list[Problem]:
    """pydantic's errors in the manifest's own terms. Values are left out, as they may be secret."""
    messages: dict[str, list[str]] = {}
    for detail in error.errors(include_url=False):
        path, siblings = _locate(model, detail["loc"])
        if detail["type"] == "extra_forbidden":
            message = "unknown field" + suggest(str(path[-1]), siblings)
        elif detail["type"] == "missing":
            message = "is required"
        elif detail["type"] in _EXPECTED_TYPES:
            message = type_advice(_EXPECTED_TYPES[detail["type"]], detail["input"])
        else:
            message = detail["msg"].removeprefix("Value error, ").replace("Input should", "must")
        messages.setdefault(format_path((*prefix, *path)), []).append(message)
    return [Problem(path, _either(list(dict.fromkeys(texts)))) for path, texts in messages.items()]


def _either(messages: list[str]) -> str:
    """Joins the errors of a union's members into one. Advice after a `;` is dropped, as it suits only one member."""
    if len(messages) == 1 or not all(message.startswith("must be ") for message in messages):
        return ", or ".join(messages)
    return "must be " + " or ".join(message.removeprefix("must be ").partition(";")[0] for message in messages)


def _locate(model: type[BaseModel], location: Path) -> tuple[Path, list[str]]:
    """The location without pydantic's union tags, and the field names valid at its end."""
    path: list[str | int] = []
    siblings: list[str] = []
    current: Any = model
    for part in location:
        options = _alternatives(current)
        models = [option for option in options if isinstance(option, type) and issubclass(option, BaseModel)]
        if len(options) > 1:
            named = [option for option in models if option.__name__ in str(part)]
            current = named[0] if named else Any
            continue
        path.append(part)
        if models:
            fields = {each.alias or name: each.annotation for name, each in models[0].model_fields.items()}
            siblings, current = list(fields), fields.get(str(part), Any)
        else:
            arguments = [argument for argument in typing.get_args(options[0]) if argument is not ...]
            current = arguments[-1] if arguments else Any
    return tuple(path), siblings


def _alternatives(annotation: Any) -> list[Any]:
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        return _alternatives(typing.get_args(annotation)[0])
    if origin in (typing.Union, type(int | str)):
        members = [member for member in typing.get_args(annotation) if member is not type(None)]
        return [option for member in members for option in _alternatives(member)]
    return [annotation]
