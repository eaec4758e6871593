"""The result of `kthena diff`, as text and as JSON."""

import difflib
from dataclasses import asdict

import orjson
from pydantic.alias_generators import to_camel

from kthena.api.names import Label
from kthena.cli.output import printable, to_yaml
from kthena.k8s.objects import Object, canonical
from kthena.offline.diff import Drains, Impact

_HOW = {"updated": " in place", "rebuilt": " after a failure"}


def _pod_diff(old: Object, new: Object) -> list[str]:
    def lines(pod: Object) -> list[str]:
        hashes = (Label.REVISION, Label.ROLE_TEMPLATE_HASH)
        labels = {key: value for key, value in pod["metadata"]["labels"].items() if key not in hashes}
        shown = {"metadata": pod["metadata"] | {"labels": labels}, "spec": pod["spec"]}
        return to_yaml([orjson.loads(canonical(shown))]).splitlines()

    name = old["metadata"]["name"]
    return list(difflib.unified_diff(lines(old), lines(new), f"{name} (old)", f"{name} (new)", n=2, lineterm=""))


def as_json(result: Impact) -> Object:
    roles = [
        {key: value for key, value in asdict(role).items() if not key.endswith("_pods")}
        | {"diff": [line for pair in zip(role.old_pods, role.new_pods, strict=True) for line in _pod_diff(*pair)]}
        for role in result.roles
    ]
    counts = {"fewestServing": result.fewest_serving, "mostExisting": result.most_existing}
    drains = {to_camel(key): value for key, value in asdict(result.drains).items()}
    claims = {"onEmptyClaims": result.on_empty_claims, "deletedClaims": result.deleted_claims}
    warnings = {"outage": result.outage, **claims, "holds": result.holds, "notes": result.notes}
    devices = {
        name: {moment: held[name] for moment, held in result.devices._asdict().items()}
        for name in sorted(result.devices.now | result.devices.peak)
    }
    course = {"stages": result.stages, "drains": drains, "devices": devices, "underWay": result.under_way}
    return {"model": result.model, "roles": roles, **counts, **warnings, **course}


def _describe_drains(drains: Drains) -> str:
    counts = ((drains.groups, "group"), (drains.replicas, "role replica"))
    units = " and ".join(f"{count} {noun}{'s' * (count != 1)}" for count, noun in counts if count)
    if not units:
        return "none, so pods are stopped at once and requests to them can fail"
    waits = [f"{drains.seconds:g} s out of traffic"] * bool(drains.seconds)
    waits += [f"up to {drains.hook_seconds:g} s for drain hooks"] * bool(drains.hook_seconds)
    return f"{units}, each with {', then '.join(waits) or 'no wait'}"


def as_text(name: str, namespace: str, result: Impact) -> str:
    shown = as_json(result)
    if result.model != "kept":
        lines = [f"{name}: the model is {result.model}, in namespace {namespace}"]
    else:
        lines = [f"{name}:" if any(role.replaced for role in result.roles) else f"{name}: no pod is replaced"]
    if result.under_way:
        lines.append("  this is under way already, and happens without the edit too")
    for role in shown["roles"]:
        counts = [
            f"{role[what]} pod{'s' * (role[what] != 1)} {what}{_HOW.get(what, '')}"
            for what in ("replaced", "updated", "added", "removed", "rebuilt")
            if role[what]
        ]
        lines.append(f"  {role['role']}: {', '.join(counts) or 'untouched'}")
        lines += [f"    because {reason}" for reason in role["reasons"]]
        lines += [f"      {line}" for line in role["diff"]]
    lines += [f"  {stage}" for stage in result.stages]
    if result.restarts_pods or any(role.removed for role in result.roles):
        lines.append(f"  drains: {_describe_drains(result.drains)}")
    lines.append(f"  groups: at least {result.fewest_serving} serving, at most {result.most_existing} in existence")
    for device, held in shown["devices"].items():
        lines.append(f"  {device}: {held['now']} now, {held['peak']} at the peak, {held['after']} afterwards")
    lines += [f"  note: {note}" for note in result.notes]
    if result.outage:
        surge = "let each stage grow before it shrinks" if result.stages else "set maxSurge with maxUnavailable: 0"
        remedy = f"; add replicas, or {surge}" * result.restarts_pods
        lines.append(f"  WARNING: this edit means an outage, as at some point no group serves{remedy}")
    if empty := result.on_empty_claims:
        pods = f"{empty[0]} starts" if len(empty) == 1 else f"{len(empty)} pods, such as {empty[0]}, start"
        lines.append(f"  WARNING: {pods} on empty claims, unless earlier pods of the same names have left theirs")
    if gone := result.deleted_claims:
        claims = f"the claim {gone[0]} is" if len(gone) == 1 else f"{len(gone)} claims, such as {gone[0]}, are"
        lines.append(f"  WARNING: {claims} deleted")
    lines += [f"  WARNING: {hold}" for hold in result.holds]
    return "\n".join(map(printable, lines))
