"""The operator's file of plugin settings: what a ModelServing's author may not decide."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from kthena.api.documents import read_documents
from kthena.api.problems import UserError, model_problems
from kthena.plugins.base import ConfigModel


class OperatorChoices(ConfigModel):
    """What the operator says about one plugin."""

    settings: dict[str, Any] = {}
    mandatory: bool = False
    allow_cluster_scoped: bool = False


def read_plugin_settings(path: Path) -> dict[str, OperatorChoices]:
    """The file maps plugin names to their choices. `{fromFile: PATH}` stands for the text of that file."""
    choices: dict[str, OperatorChoices] = {}
    errors: list[str] = []
    for document in read_documents(read_file(path), str(path)):
        errors += document.errors
        if not isinstance(document.value, dict):
            raise UserError(f"{path}: must map plugin names to their settings")
        for name, written in document.value.items():
            try:
                choices[name] = OperatorChoices.model_validate(_with_files(written or {}, path.parent), by_name=False)
            except ValidationError as error:
                problems = model_problems(error, OperatorChoices, (name,))
                errors += [f"{document.place(problem.path)}: {problem}" for problem in problems]
    if errors:
        raise UserError("\n".join(errors))
    return choices


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from None


def _with_files(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_with_files(item, folder) for item in value]
    if not isinstance(value, dict):
        return value
    if set(value) != {"fromFile"}:
        return {key: _with_files(item, folder) for key, item in value.items()}
    path = folder / str(value["fromFile"])
    try:
        return read_file(path).decode().rstrip("\r\n")
    except UnicodeDecodeError:
        raise UserError(f"{path}: is not UTF-8 text") from None
