"""The operator's file of plugin settings: what a ModelServing's author may not decide."""

from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from kthena.api.problems import Problem, UserError, model_problems
from kthena.k8s.objects import Path as FieldPath
from kthena.k8s.objects import format_path, without_nulls
from kthena.manifests.documents import MAX_BYTES, read_documents
from kthena.plugins.base import ConfigModel


class OperatorChoices(ConfigModel):
    """What the operator says about one plugin."""

    settings: dict[str, Any] = {}
    mandatory: bool = False
    allow_cluster_scoped: bool = False
    max_drain_seconds: float = Field(3600, ge=0, le=7 * 24 * 3600)


def read_plugin_settings(path: Path) -> dict[str, OperatorChoices]:
    """The file maps plugin names to their choices. `{fromFile: PATH}` stands for the text of that file."""
    choices: dict[str, OperatorChoices] = {}
    errors: list[str] = []
    for document in read_documents(read_file(path), str(path)):
        errors += document.errors
        if not isinstance(document.value, dict):
            raise UserError(f"{document.place('')}: must map plugin names to their settings")
        for name, written in document.value.items():
            problems = [Problem(name, "is in an earlier document too; keep one")] if name in choices else []
            filled = _with_files({} if written is None else without_nulls(written), path.parent, (name,), problems)
            try:
                choices[name] = OperatorChoices.model_validate(filled, by_name=False)
            except ValidationError as error:
                problems += model_problems(error, OperatorChoices, (name,))
            errors += [f"{document.place(problem.path)}: {problem}" for problem in problems]
    if errors:
        raise UserError("\n".join(errors))
    return choices


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            data = stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise UserError(f"{path}: is larger than the limit of {MAX_BYTES // 2**20} MiB")
    return data


def _with_files(value: Any, folder: Path, at: FieldPath, problems: list[Problem]) -> Any:
    if isinstance(value, list):
        return [_with_files(item, folder, (*at, index), problems) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    if set(value) != {"fromFile"}:
        return {key: _with_files(item, folder, (*at, key), problems) for key, item in value.items()}
    path = folder / str(value["fromFile"])
    try:
        return read_file(path).decode("utf-8-sig").rstrip("\r\n")
    except (UserError, ValueError) as error:
        cause = str(error) if isinstance(error, UserError) else f"{path}: cannot be read as UTF-8 text"
        problems.append(Problem(format_path((*at, "fromFile")), cause))
        return ""
