"""Several ModelServings as a table, one row each."""

import re
from collections.abc import Sequence

from rich.text import Text

from kthena.cli.output import table_rows
from kthena.cli.screen import Line, Rank
from kthena.cli.status_view import Overview

_HEAD = ("NAMESPACE", "NAME", "STATE", "GROUPS", "IMAGE", "DEVICES", "ROLLOUT", "TROUBLE")


def table_lines(overviews: Sequence[Overview], *, with_namespace: bool) -> list[Line]:
    """Those in trouble come first."""
    rows = sorted(map(_row, overviews), key=lambda row: (not row[-1], row[:2]))
    head, *body = table_rows([[cell or "-" for cell in row[not with_namespace :]] for row in (_HEAD, *rows)])
    lines = [Line(Text(head, "bold"), Rank.VITAL, wraps=False)]
    for row, text in zip(rows, body, strict=True):
        lines.append(Line(Text(text, "red" if row[-1] else ""), Rank.VITAL if row[-1] else Rank.USEFUL))
    return lines


def _row(overview: Overview) -> tuple[str, ...]:
    groups = f"{overview.status.get('availableReplicas', 0)}/{overview.wanted_groups}"
    images = ",".join(dict.fromkeys(map(_short, overview.images())))
    state = overview.state if overview.spec_seen else "Unseen"
    devices = ", ".join(f"{count} {_short(name)}" for name, count in overview.devices().items())
    return overview.namespace, overview.name, state, groups, images, devices, _rollout(overview), _trouble(overview)


def _short(name: str) -> str:
    """An image or a resource without its domain and path, and with only the start of a digest."""
    return re.sub(r"@\w+:(\w{12})\w*$", r"@\1", name.rpartition("/")[2])


def _rollout(overview: Overview) -> str:
    updated, wanted = overview.status.get("updatedReplicas", 0), overview.wanted_groups
    return "failed" if overview.steering.failure else f"{updated}/{wanted} updated"


def _trouble(overview: Overview) -> str:
    pods: dict[str, int] = {}
    for each in overview.troubles():
        pods[each.reason] = pods.get(each.reason, 0) + len(each.pods)
    return ", ".join(reason + f" ({count})" * bool(count) for reason, count in pods.items())
