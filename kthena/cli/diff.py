"""`kthena diff`: which pods an edit replaces, and why."""

import difflib
from dataclasses import asdict
from typing import Annotated

import orjson
import typer
from pydantic.alias_generators import to_camel

from kthena.api.names import Label
from kthena.api.problems import UserError
from kthena.cli import options as opt
from kthena.cli.offline import read_valid
from kthena.cli.output import Format, plugin_output_aside, print_json, printable, to_yaml
from kthena.k8s.objects import Object, canonical
from kthena.manifests.files import Manifests
from kthena.offline.diff import Drains, Impact, impact
from kthena.plugins.cluster import StaticSource


def diff(
    old: Annotated[str, typer.Argument(metavar="OLD", help="The manifest that is running; - for standard input.")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="The edited manifest.")],
    output: opt.Output = Format.TEXT,
    plugin: opt.ExtraPlugins = None,
    default_plugins: opt.DefaultPlugins = None,
    allow_plugins: opt.AllowPlugins = None,
    plugin_settings: opt.PluginSettings = None,
) -> None:
    """Say which pods an edit replaces and why, and how many groups keep serving."""
    if old == new == "-":
        raise UserError("only one of OLD and NEW can be standard input")
    with plugin_output_aside():
        registry = opt.PluginFlags(plugin, default_plugins, allow_plugins, plugin_settings).registry()
        before, after = read_valid(old, registry), read_valid(new, registry)
        outside = StaticSource(before.others), StaticSource(after.others)
        impacts = {
            running["metadata"]["name"]: impact(running, edited, registry, *outside)
            for running, edited in _pairs(before, after)
        }
    if output is Format.JSON:
        print_json({name: _as_json(each) for name, each in impacts.items()})
        return
    for name, each in impacts.items():
        _print(name, each)


def _pairs(before: Manifests, after: Manifests) -> list[tuple[Object, Object]]:
    running, edited = (
        {each.value["metadata"]["name"]: each.value for each in side.servings} for side in (before, after)
    )
    if running.keys() != edited.keys():
        raise UserError(
            f"OLD has {', '.join(running)} and NEW has {', '.join(edited)}. "
            "A ModelServing under another name is a new one, and shares no pod with the old."
        )
    for name, serving in running.items():
        # `kubectl get` names the namespace, and a file often leaves it to the context.
        namespaces = {side["metadata"].get("namespace") for side in (serving, edited[name])} - {None}
        if len(namespaces) > 1:
            raise UserError(f"{name} is in different namespaces in OLD and NEW, so they share no pod")
        serving["metadata"]["namespace"] = edited[name]["metadata"]["namespace"] = next(iter(namespaces), "default")
    return [(running[name], edited[name]) for name in running]


def _pod_diff(old: Object, new: Object) -> list[str]:
    def lines(pod: Object) -> list[str]:
        hashes = (Label.REVISION, Label.ROLE_TEMPLATE_HASH)
        labels = {key: value for key, value in pod["metadata"]["labels"].items() if key not in hashes}
        shown = {"metadata": pod["metadata"] | {"labels": labels}, "spec": pod["spec"]}
        return to_yaml([orjson.loads(canonical(shown))]).splitlines()

    name = old["metadata"]["name"]
    return list(difflib.unified_diff(lines(old), lines(new), f"{name} (old)", f"{name} (new)", n=2, lineterm=""))


def _as_json(result: Impact) -> Object:
    roles = [
        {key: value for key, value in asdict(role).items() if not key.endswith("_pods")}
        | {"diff": [line for pair in zip(role.old_pods, role.new_pods, strict=True) for line in _pod_diff(*pair)]}
        for role in result.roles
    ]
    counts = {"fewestServing": result.fewest_serving, "mostExisting": result.most_existing}
    drains = {to_camel(key): value for key, value in asdict(result.drains).items()}
    claims = {"onEmptyClaims": result.on_empty_claims, "deletedClaims": result.deleted_claims}
    warnings = {"outage": result.outage, **claims, "holds": result.holds}
    return {"roles": roles, **counts, **warnings, "stages": result.stages, "drains": drains}


def _describe_drains(drains: Drains) -> str:
    counts = ((drains.groups, "group"), (drains.replicas, "role replica"))
    units = " and ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts if count)
    if not units:
        return "none, so pods are stopped at once and requests to them can fail"
    waits = [f"{drains.seconds:g} s out of traffic"] * bool(drains.seconds)
    waits += [f"up to {drains.hook_seconds:g} s for drain hooks"] * bool(drains.hook_seconds)
    return f"{units}, each with {', then '.join(waits) or 'no wait'}"


def _print(name: str, result: Impact) -> None:
    lines = [f"{name}:" if any(role.replaced for role in result.roles) else f"{name}: no pod is replaced"]
    for role in _as_json(result)["roles"]:
        counts = [
            f"{role[what]} pod{'s' * (role[what] != 1)} {what}{' in place' * (what == 'updated')}"
            for what in ("replaced", "updated", "added", "removed")
            if role[what]
        ]
        lines.append(f"  {role['role']}: {', '.join(counts) or 'untouched'}")
        lines += [f"    because {reason}" for reason in role["reasons"]]
        lines += [f"      {line}" for line in role["diff"]]
    lines += [f"  {stage}" for stage in result.stages]
    if any(role.replaced or role.updated or role.removed for role in result.roles):
        lines.append(f"  drains: {_describe_drains(result.drains)}")
    lines.append(f"  groups: at least {result.fewest_serving} serving, at most {result.most_existing} in existence")
    if result.outage:
        surge = "let each stage grow before it shrinks" if result.stages else "set maxSurge with maxUnavailable: 0"
        remedy = f"; add replicas, or {surge}" * any(role.replaced or role.updated for role in result.roles)
        lines.append(f"  WARNING: this edit means an outage, as at some point no group serves{remedy}")
    if empty := result.on_empty_claims:
        pods = f"{empty[0]} starts" if len(empty) == 1 else f"{len(empty)} pods, such as {empty[0]}, start"
        lines.append(f"  WARNING: {pods} on empty claims, unless earlier pods of the same names have left theirs")
    if gone := result.deleted_claims:
        claims = f"the claim {gone[0]} is" if len(gone) == 1 else f"{len(gone)} claims, such as {gone[0]}, are"
        lines.append(f"  WARNING: {claims} deleted")
    lines += [f"  WARNING: {hold}" for hold in result.holds]
    print("\n".join(map(printable, lines)))
