"""Connects a command to a cluster."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from kthena.api.names import MODEL_SERVING
from kthena.api.problems import UserError
from kthena.k8s.objects import Object

if TYPE_CHECKING:
    from kthena.client.client import Client

_T = TypeVar("_T")


def connected(
    work: Callable[["Client", str], Awaitable[_T]],
    kubeconfig: str | None,
    context: str | None,
    namespace: str | None = None,
    server: str | None = None,
) -> _T:
    """Runs `work(client, namespace)` to its end."""
    from kthena.client.client import ApiError, Client
    from kthena.client.credentials import Credentials, CredentialsError

    async def main() -> _T:
        async with Client(Credentials(kubeconfig, context, server)) as client:
            return await work(client, namespace or (await client.credentials.access()).namespace)

    try:
        from uvloop import new_event_loop
    except ImportError:
        from asyncio import new_event_loop  # type: ignore[assignment]
    try:
        with asyncio.Runner(loop_factory=new_event_loop) as runner:
            return runner.run(main())
    except (ApiError, CredentialsError) as error:
        raise UserError(str(error)) from None


async def get_serving(client: "Client", namespace: str, name: str) -> Object:
    serving = await client.get(MODEL_SERVING, namespace, name) if name else None
    if serving is None:
        raise UserError(f"there is no ModelServing {name!r} in namespace {namespace}")
    return serving
