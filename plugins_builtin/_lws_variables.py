"""Finds containers that were copied from a LeaderWorkerSet and still read variables that only its webhook sets."""

import re
from collections.abc import Iterator
from typing import Any

from kthena import Context, Problem
from plugins_builtin._templates import commands, items, pod_specs

_PREFIX = "LWS_"
EQUIVALENTS = {
    "LWS_LEADER_ADDRESS": "ENTRY_ADDRESS",
    "LWS_GROUP_SIZE": "GROUP_SIZE",
    "LWS_WORKER_INDEX": "WORKER_INDEX",
}
_NAME = re.compile(r"\bLWS_\w+", re.A)
# To the kubelet, `$$` is an escaped `$`.
_FOR_KUBELET = re.compile(r"\$\$|\$\((LWS_\w+)\)", re.A)
# Not `${NAME:-default}` and its kin, which provide for an unset variable.
_FOR_SHELL = re.compile(r"(?<!\\)\$(?:\{(?=\w+\b(?!:?[-=+])))?(LWS_\w+)", re.A)
_ARITHMETIC = re.compile(r"\$\(\([^()=]*\)\)")
_TESTED = re.compile(r"""-[nz] ["']?\$\{?(LWS_\w+)""", re.A)
_READS_OTHER_CODE = re.compile(r"(?<![^\s;&|({])(?:source|eval|\.)[ \t]")
_COMMENT = re.compile(r"^[ \t]*#.*", re.M)
_MAX_NAMES = 4


def unset_variables(ctx: Context) -> Iterator[Problem]:
    for pod in pod_specs(ctx):
        template = f"{pod.role} {'entry' if pod.is_entry else 'worker'}"
        for path, container in pod.containers():
            for name in _unset(container)[:_MAX_NAMES]:
                instead = f"use {EQUIVALENTS[name]}" if name in EQUIVALENTS else "set it"
                message = f"nothing sets {name} in the {template}'s container {container.get('name')!r}"
                remedy = f"{instead}, or run `kthena convert` on the LeaderWorkerSet"
                yield Problem(path, f"{message}; {remedy}", warning=True)


def _unset(container: dict[str, Any]) -> list[str]:
    env = items(container, "env", dict)
    script = _COMMENT.sub("", "\n".join(commands(container)))
    text = "\n".join([script, *(str(each.get("value")) for each in env)])
    if _PREFIX not in text:
        return []
    # Arithmetic reads a variable by its bare name.
    script = _ARITHMETIC.sub(lambda sum_: re.sub(r"(?<![\w${])(?=LWS_)", "$", sum_[0]), script)
    read = [name for name in _FOR_KUBELET.findall(text) if name]
    if not _READS_OTHER_CODE.search(script):
        read += _FOR_SHELL.findall(script)
    # Any other mention, such as `export NAME=`, `read NAME` or a default, may set it or provide for its absence.
    handled = {*_NAME.findall(_FOR_SHELL.sub(" ", _FOR_KUBELET.sub(" ", script))), *_TESTED.findall(script)}
    handled.update(str(each.get("name")) for each in env)
    prefixes = tuple(str(each.get("prefix") or "") for each in items(container, "envFrom", dict))
    if any(each.startswith(_PREFIX) or _PREFIX.startswith(each) for each in prefixes):
        return []
    return [name for name in dict.fromkeys(read) if name not in handled]
