"""`kthena manifests`."""

import re
import sys
from dataclasses import replace
from typing import Annotated

import typer

from kthena.api.problems import UserError
from kthena.cli import options as opt
from kthena.cli.output import ObjectFormat, plugin_output_aside, print_json, printable, to_yaml
from kthena.install.manifests import DEFAULT_IMAGE, DEFAULT_NAMESPACE, DEFAULT_USER, SETTINGS_SECRET, Install
from kthena.plugins.translator import translators


def manifests(
    image: Annotated[str, typer.Option(help="Built from the Dockerfile, with the plugins that are installed here.")] = (
        DEFAULT_IMAGE
    ),
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", metavar="NAME", help="Where the controller runs.")
    ] = DEFAULT_NAMESPACE,
    replicas: Annotated[int, typer.Option(min=0, help="One leads, and the rest stand by.")] = 2,
    crd: Annotated[bool, typer.Option(help="Include the ModelServing CRD. Plugins' own CRDs always come.")] = True,
    webhook: Annotated[bool, typer.Option(help="Include the validating webhook.")] = True,
    watch_namespace: Annotated[
        list[str] | None, typer.Option(metavar="A,B", help="Serve, and hold rights in, only these namespaces.")
    ] = None,
    run_as_user: Annotated[
        str, typer.Option(metavar="UID|none", help="The controller's user. On OpenShift, which assigns one, say none.")
    ] = str(DEFAULT_USER),
    translate: opt.Translate = None,
    helm_values: Annotated[
        bool, typer.Option("--helm-values", help="Print the chart's values for the same install.")
    ] = False,
    output: opt.ObjectOutput = ObjectFormat.YAML,
    plugin: opt.ExtraPlugins = None,
    default_plugins: opt.DefaultPlugins = None,
    allow_plugins: opt.AllowPlugins = None,
    plugin_settings: opt.PluginSettings = None,
) -> None:
    """Print what a cluster needs to run the controller, for `kubectl apply -f -`."""
    served = opt.namespaces("--watch-namespace", watch_namespace)
    if opt.namespaces("--namespace", [namespace]) != [namespace]:
        raise UserError("--namespace: takes one name; --watch-namespace chooses the namespaces to serve")
    if not re.fullmatch(r"[!-~]+", image):
        raise UserError(f"--image {image!r}: is not an image's name")
    user = _user(run_as_user)
    flags = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings)
    with plugin_output_aside():
        registry = flags.registry()
        followed = [each.instance.name for each in translators(registry, opt.translated(translate))]
        notes = [
            f"{each.error}; it gets no rights"
            for each in registry.all()
            if each.error and registry.is_allowed(each.name)
        ]
    if plugin_settings:
        notes.append(
            f"The settings may hold secrets, so they are not printed. Create the Secret {SETTINGS_SECRET} in "
            f"{namespace} from {plugin_settings.name} and the files that it names."
        )
    for note in notes:
        print(printable(note), file=sys.stderr)
    arguments = replace(flags, plugin_settings=None).arguments()
    settings_file = plugin_settings.name if plugin_settings else ""
    install = Install(
        registry, image, namespace, replicas, crd, webhook, served, arguments, settings_file, user, followed
    )
    if output is ObjectFormat.YAML:
        print(to_yaml([install.helm_values()] if helm_values else install.objects()), end="")
    else:
        print_json(
            install.helm_values() if helm_values else {"apiVersion": "v1", "kind": "List", "items": install.objects()}
        )


def _user(text: str) -> int | None:
    if text == "none":
        return None
    if not re.fullmatch(r"[0-9]{1,10}", text) or not 0 < int(text) < 2**31:
        raise UserError(f"--run-as-user {text!r}: must be none, or a user's number other than root's 0")
    return int(text)
