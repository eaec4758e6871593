"""`kthena new-plugin`: a package that is ready to install and test."""

import re
import shlex
from importlib import resources
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from kthena.api.problems import UserError
from kthena.plugins.registry import Registry


def new_plugin(
    name: Annotated[
        str, typer.Argument(metavar="NAME", help="As it will be listed in spec.plugins, such as model-cache.")
    ],
    directory: Annotated[
        Path | None, typer.Option(help="Where to write it. By default a new folder named NAME.")
    ] = None,
) -> None:
    """Write a new plugin package, with a manifest and a test."""
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", name) or len(name) > 63:
        raise UserError(f"{name!r} is not a plugin name; use lower-case words joined by '-', such as model-cache")
    if name in Registry().names:
        raise UserError(f"a plugin named {name!r} is installed already, and two cannot share a name")
    folder = directory or Path(name)
    module = "kthena_" + name.replace("-", "_")
    class_name = name.title().replace("-", "")
    # These are keywords, or names that the module or its test imports.
    class_name += "Plugin" * (class_name in ("None", "True", "False", "Literal", "Path", "Plugin", "Pod"))
    files = {
        "pyproject.toml": "pyproject",
        "README.md": "readme",
        "example.yaml": "example",
        f"{module}.py": "plugin",
        f"test_{module}.py": "test",
    }
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} is not empty; choose another --directory")
        folder.mkdir(parents=True, exist_ok=True)
        for filename, template in files.items():
            text = (resources.files("kthena.cli") / "templates" / f"{template}.tmpl").read_text(encoding="utf-8")
            (folder / filename).write_text(
                Template(text).substitute(name=name, module=module, class_name=class_name), encoding="utf-8"
            )
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}") from None
    steps = (
        f"cd {shlex.quote(str(folder))}",
        "pip install -e '.[test]'",
        "pytest",
        "kthena render example.yaml --explain",
    )
    print(f"Wrote {folder}. Next:", *steps, sep="\n  ")
