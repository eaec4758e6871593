"""What kubectl's users type: `-n` before the command, `modelserving/NAME`, and Tab."""

import asyncio
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperGroup

from kthena.api.names import MODEL_SERVING, SHORT_NAME
from kthena.api.problems import UserError
from kthena.cli.connection import connected

if TYPE_CHECKING:
    from kthena.client.client import Client

_SHARED_FLAGS = ("namespace", "context", "kubeconfig")
_GROUP = MODEL_SERVING.api_version.partition("/")[0]
_KINDS = (MODEL_SERVING.kind.lower(), MODEL_SERVING.plural, SHORT_NAME)
# The shell is frozen meanwhile.
_COMPLETION_SECONDS = 3


class ForwardingGroup(TyperGroup):
    """Hands its connection flags on to the command, so that one which has no use for them refuses them."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        flags = [f"--{flag}={ctx.params[flag]}" for flag in _SHARED_FLAGS if ctx.params.get(flag) is not None]
        return name, command, [*flags, *rest]


def bare_name(written: str | None) -> str | None:
    """Also takes what `kubectl get -o name` prints, where the kind has its API group."""
    kind, _, name = (written or "").partition("/")
    return name if name and kind.lower().removesuffix(f".{_GROUP}") in _KINDS else written


def complete_name(ctx: typer.Context, incomplete: str) -> list[str]:
    async def read(client: "Client", namespace: str) -> list[str]:
        async with asyncio.timeout(_COMPLETION_SECONDS):
            return [each["metadata"]["name"] for each in await client.list(MODEL_SERVING, namespace)]

    kind, slash, _ = incomplete.rpartition("/")
    try:
        found = connected(read, *(ctx.params.get(flag) for flag in ("kubeconfig", "context", "namespace")))
    except (UserError, TimeoutError):
        return []
    return [kind + slash + name for name in found]
