"""Lets checking go on past a mistyped field, so that a manifest's errors come at once and each comes once."""

import difflib
import re
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import ValidationError

from kthena.api.models import ModelServing
from kthena.api.problems import Problem
from kthena.k8s.objects import Object, without_nulls

_REQUIRED: Object = {"name": "x", "workerReplicas": 0, "roles": []}
_ROLE_NAMES = re.compile(r"spec\.template(\.roles(\[\d+](\.name)?)?)?")


def best_guess(raw: Object) -> Object:
    """A copy that parses, with the likeliest value or the default in the place of each one that does not."""
    mended: Object = without_nulls(raw)
    # A round fixes one level of nesting. A missing spec takes three: `spec`, `template` and `roles`.
    for _ in range(5):
        try:
            ModelServing.model_validate(mended, by_name=False)
        except ValidationError as error:
            for detail in error.errors(include_url=False):
                _mend(mended, detail)
        else:
            break
    return mended


def _mend(root: Object, detail: Any) -> None:
    *parents, key = detail["loc"]
    holder: Any = root
    for step in parents:
        holder = holder[step]
    kind, written = detail["type"], detail["input"]
    if kind == "missing":
        holder[key] = _REQUIRED.get(key, {})
    elif kind == "string_type":
        holder[key] = str(written).lower()
    elif kind == "int_type" and re.fullmatch(r"-?[0-9]{1,18}", str(written)):
        holder[key] = int(written)
    elif kind == "literal_error":
        choices = re.findall(r"'(\w+)'", detail["ctx"]["expected"])
        holder[key] = difflib.get_close_matches(str(written)[:100], choices, cutoff=0)[0]
    elif isinstance(holder, list):
        holder[key] = {}
    else:
        del holder[key]


def without_echoes(misspelt: Sequence[Problem], others: Iterable[Problem]) -> list[Problem]:
    """Both lists, without the problems that a misspelt or mistyped field causes, such as "is required" for its name."""
    meant = {
        problem.path[: problem.path.rfind(".") + 1] + match[1]
        for problem in misspelt
        if (match := re.fullmatch(r"unknown field; did you mean '(\w+)'\?", problem.message))
    }
    causes = [problem for problem in misspelt if not (problem.path in meant and problem.message == "is required")]
    explained = {problem.path for problem in misspelt}
    roles_unknown = any(map(_ROLE_NAMES.fullmatch, explained))
    return causes + [
        problem
        for problem in others
        if explained.isdisjoint(_ancestors(problem.path))
        and not (problem.path in meant and "required" in problem.message)
        and not (roles_unknown and "names no role" in problem.message)
    ]


def _ancestors(path: str) -> list[str]:
    return [path[: match.start()] for match in re.finditer(r"[.\[]|$", path)]
