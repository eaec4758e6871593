"""Options that several commands share."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from kthena.api.problems import UserError
from kthena.cli.kubectl_habits import bare_name, complete_name
from kthena.cli.output import Format, ObjectFormat
from kthena.k8s.labels import NAMESPACE
from kthena.plugins.operator_settings import read_plugin_settings
from kthena.plugins.registry import DEFAULT_PLUGINS, Registry

Name = Annotated[
    str,
    typer.Argument(
        metavar="NAME", help="The ModelServing, or modelserving/NAME.", callback=bare_name, autocompletion=complete_name
    ),
]
OptionalName = Annotated[
    str | None,
    typer.Argument(
        metavar="[NAME]", help="The ModelServing; by default, all.", callback=bare_name, autocompletion=complete_name
    ),
]
Output = Annotated[Format, typer.Option("--output", "-o")]
ObjectOutput = Annotated[ObjectFormat, typer.Option("--output", "-o")]
Kubeconfig = Annotated[
    str | None, typer.Option("--kubeconfig", metavar="PATH", help="By default, where kubectl looks.")
]
KubeContext = Annotated[str | None, typer.Option("--context", metavar="NAME", help="The kubeconfig context.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", metavar="NAME", help="By default, the context's.")]
ExtraPlugins = Annotated[
    list[str] | None,
    typer.Option("--plugin", metavar="NAME=module:Class", help="Load a plugin that has no package yet."),
]
DefaultPlugins = Annotated[
    str | None,
    typer.Option(
        "--default-plugins", metavar="A,B", help=f"What ends every chain, in place of {', '.join(DEFAULT_PLUGINS)}."
    ),
]
AllowPlugins = Annotated[
    str | None, typer.Option("--allow-plugins", metavar="A,B", help="Load only these, the defaults and --plugin.")
]
PluginSettings = Annotated[
    Path | None, typer.Option("--plugin-settings", metavar="FILE", help="The operator's settings.")
]
Translate = Annotated[
    list[str] | None,
    typer.Option("--translate", metavar="A,B", help="Follow these plugins' kinds, such as leaderworkerset."),
]


def split(names: str) -> list[str]:
    return [name.strip() for name in names.split(",") if name.strip()]


def translated(written: list[str] | None) -> list[str]:
    return list(dict.fromkeys(split(",".join(written or ()))))


def namespaces(flag: str, written: list[str] | None) -> list[str]:
    found = list(dict.fromkeys(split(",".join(written or ()))))
    for name in found:
        if not NAMESPACE.fullmatch(name):
            raise UserError(f"{flag} {name!r}: a namespace's name is at most 63 of a-z, 0-9 and '-'")
    return found


@dataclass(frozen=True)
class PluginFlags:
    plugin: list[str] | None = None
    default_plugins: str | None = None
    allow_plugins: str | None = None
    plugin_settings: Path | None = None

    def registry(self) -> Registry:
        """Refuses to go on when a mandatory plugin does not load."""
        extra = {}
        for written in self.plugin or ():
            match = re.fullmatch(r"([^=]+)=([\w.]+:[\w.]+)", written)
            if match is None or match[1] in extra:
                raise UserError(f"--plugin {written}: expected NAME=module:Class, and each name once")
            extra[match[1]] = match[2]
        choices = read_plugin_settings(self.plugin_settings) if self.plugin_settings else {}
        registry = Registry(
            extra,
            defaults=DEFAULT_PLUGINS if self.default_plugins is None else split(self.default_plugins),
            allow=None if self.allow_plugins is None else split(self.allow_plugins),
            choices=choices,
        )
        for name in registry.mandatory:
            if error := registry.get(name).error:
                raise UserError(f"--plugin-settings: the mandatory {error}")
        return registry

    def arguments(self) -> list[str]:
        """The same choices, for another `kthena` process."""
        single = {
            "default-plugins": self.default_plugins,
            "allow-plugins": self.allow_plugins,
            "plugin-settings": self.plugin_settings,
        }
        pairs = [*(("plugin", each) for each in self.plugin or ()), *single.items()]
        return [f"--{flag}={value}" for flag, value in pairs if value is not None]
