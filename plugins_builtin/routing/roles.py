"""Telling the prefill role from the decode role."""

from collections.abc import Iterator
from typing import NamedTuple

from kthena import Context, ModelServing, Plugin, Problem

_PICKER = "endpoint-picker"


class Split(NamedTuple):
    prefill: str
    decode: str


def picker_skips_workers(ctx: Context) -> bool:
    """endpoint-picker splits requests, but its scope keeps it from giving workers the label and sidecar for that."""
    picker, serving = ctx.plugins.get(_PICKER), ctx.model_serving
    if not (isinstance(picker, SplitsRoles) and picker.split(serving)):
        return False
    return any(each.name == _PICKER and each.scope and each.scope.target == "Entry" for each in serving.spec.plugins)


class SplitsRoles(Plugin):
    """A plugin that tells prefill from decode."""

    prefill_role: str = "prefill"
    """The role that prefills. Requests are split only when both roles exist."""
    decode_role: str = "decode"
    """The role that decodes."""

    def split(self, serving: ModelServing) -> Split | None:
        roles = Split(self.prefill_role, self.decode_role)
        return roles if all(map(serving.spec.role, roles)) else None

    def split_problems(self, ctx: Context) -> Iterator[Problem]:
        named = {"config.prefillRole": self.prefill_role, "config.decodeRole": self.decode_role}
        known = [role.name for role in ctx.model_serving.spec.template.roles]
        if self.prefill_role == self.decode_role:
            yield Problem("config.decodeRole", "must differ from prefillRole")
        elif tuple(named.values()) != Split._fields:
            for path, role in named.items():
                if role not in known:
                    yield Problem(path, f"{role!r} names no role; the roles are: {', '.join(known)}")
        if self.split(ctx.model_serving) and not all(map(ctx.scope.covers, named.values())):
            yield Problem("scope.roles", f"must include both {self.prefill_role} and {self.decode_role}, or be unset")
