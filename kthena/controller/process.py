"""The controller as a process: its lease, its webhook and its health, each only when asked for."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from kthena.api.problems import UserError
from kthena.client.client import Client
from kthena.client.lease import DEFAULT_LEASE_SECONDS, Elector, LeadershipLostError
from kthena.controller.manager import Manager
from kthena.controller.threads import on_own_loop
from kthena.install import manifests as install
from kthena.plugins.registry import Registry

if TYPE_CHECKING:
    from aiohttp import web

log = logging.getLogger(__name__)

Handler = Callable[["web.Request"], Awaitable["web.Response"]]
# A review holds the old object and the new, and etcd takes 1.5 MiB of each.
_MAX_REQUEST_BYTES = 8 * 2**20


@dataclass(frozen=True)
class WebhookOptions:
    port: int = install.WEBHOOK_PORT
    timeout: float = 30
    service: str = install.WEBHOOK_NAME
    secret: str = install.CERTIFICATE_SECRET
    files: tuple[Path, Path] | None = None


@dataclass(frozen=True)
class ServiceOptions:
    reconcile: bool = True
    leader_elect: bool = False
    lease_seconds: int = DEFAULT_LEASE_SECONDS
    bind_address: str = "127.0.0.1"
    metrics_port: int = 0
    webhook: WebhookOptions | None = None


class Service:
    def __init__(
        self, manager: Manager, client: Client, registry: Registry, namespace: str, options: ServiceOptions
    ) -> None:
        self._manager, self._client, self._registry = manager, client, registry
        self._namespace, self._options = namespace, options
        self._elector: Elector | None = None
        self._webhook_is_up = options.webhook is None

    async def run(self) -> None:
        """Until it is cancelled. Raises `UserError` when it has lost its lease or cannot listen."""
        options = self._options
        if options.leader_elect:
            self._elector = Elector(self._own_client(), self._namespace, install.NAME, options.lease_seconds)
            self._client.before_request = self._elector.fence
        async with AsyncExitStack() as stack:
            if options.metrics_port:
                await stack.enter_async_context(self._serving_metrics())
            await stack.enter_async_context(self._manager.watching())
            try:
                # The lease and the webhook have event loops of their own, and never wait for this one.
                async with asyncio.TaskGroup() as tasks:
                    if options.webhook is not None:
                        tasks.create_task(on_own_loop(partial(self._serve_webhook, options.webhook), "webhook"))
                    await (self._lead(tasks) if options.reconcile else asyncio.Future())
            except* (LeadershipLostError, UserError) as errors:
                raise UserError(str(errors.exceptions[0])) from None

    def _own_client(self) -> Client:
        """Its requests do not queue behind a rollout, and are not fenced with it."""
        return Client(self._client.credentials.for_another_loop())

    async def _lead(self, tasks: asyncio.TaskGroup) -> None:
        if self._elector is not None:
            elected = Future[bool]()
            elected.set_running_or_notify_cancel()
            tasks.create_task(on_own_loop(partial(self._elector.run, elected.set_result), "lease"))
            standing_by = tasks.create_task(self._manager.stand_by())
            has_predecessor = await asyncio.wrap_future(elected)
            standing_by.cancel()
            await asyncio.wait([standing_by])
            if has_predecessor:
                # The caches may not hold the last leader's last writes yet.
                await self._manager.caches.catch_up()
        await self._manager.run()

    def _unready(self) -> list[str]:
        webhook = "" if self._webhook_is_up else "the webhook has no certificate yet"
        lease = self._elector.trouble if self._elector else ""
        return [*self._manager.unready(), *filter(None, (webhook, lease))]

    def _serving_metrics(self) -> AbstractAsyncContextManager[None]:
        from aiohttp import web

        from kthena.controller.metrics import Metrics

        def leading() -> bool:
            return self._options.reconcile and (self._elector is None or self._elector.leading)

        metrics = Metrics(self._manager, self._client, self._registry, leading)

        async def ready(_: web.Request) -> web.Response:
            reasons = self._unready()
            return web.Response(status=503 if reasons else 200, text="\n".join([*(reasons or ["ok"]), ""]))

        async def scrape(_: web.Request) -> web.Response:
            return web.Response(body=await metrics.text(), headers={"Content-Type": "text/plain; version=0.0.4"})

        return self._listening(self._options.metrics_port, {"GET /readyz": ready, "GET /metrics": scrape})

    async def _serve_webhook(self, options: WebhookOptions) -> None:
        from kthena.controller.certificates import Certificates
        from kthena.controller.webhook import Webhook

        client = self._own_client()
        certificates = Certificates(client, self._namespace, options.service, options.secret, options.files)
        webhook = Webhook(client, self._registry, self._namespace, options.timeout)

        async def listen() -> None:
            await certificates.loaded.wait()
            # The second path is the one in upstream's webhook configuration.
            paths = (install.WEBHOOK_PATH, "/validate-workload-ai-v1alpha1-modelserving")
            routes = {f"POST {path}": webhook.handle for path in paths}
            async with self._listening(options.port, routes, certificates.listener_context()):
                self._webhook_is_up = True
                await asyncio.Future()

        async with client:
            await asyncio.gather(certificates.run(), listen())

    @asynccontextmanager
    async def _listening(
        self, port: int, routes: Mapping[str, Handler], tls: ssl.SSLContext | None = None
    ) -> AsyncIterator[None]:
        from aiohttp import web

        async def alive(_: web.Request) -> web.Response:
            return web.Response(text="ok\n")

        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        for route, handler in {"GET /healthz": alive, **routes}.items():
            method, path = route.split()
            app.router.add_route(method, path, handler)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        address = self._options.bind_address
        try:
            await web.TCPSite(runner, None if address == "*" else address, port, ssl_context=tls).start()
        except OSError as error:
            raise UserError(f"cannot listen on {address}, port {port}: {error.strerror}") from None
        log.info("serving %s on %s, port %d", ", ".join(route.split()[1] for route in routes), address, port)
        try:
            yield
        finally:
            await runner.cleanup()
