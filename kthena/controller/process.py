"""The controller as a process: its lease, its webhook and its health, each only when asked for."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kthena.api.problems import UserError
from kthena.client.client import Client
from kthena.client.lease import DEFAULT_LEASE_SECONDS, Elector, LeadershipLostError
from kthena.controller.manager import Manager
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
        self._stack = AsyncExitStack()
        self._elector: Elector | None = None
        self._webhook_is_up = options.webhook is None

    async def run(self) -> None:
        """Until it is cancelled. Raises `UserError` when it has lost its lease or cannot listen."""
        options = self._options
        async with self._stack:
            # The lease and the certificate must not queue behind a rollout, nor be fenced with it.
            own_client = await self._stack.enter_async_context(Client(self._client.credentials))
            if options.leader_elect:
                self._elector = Elector(own_client, self._namespace, install.NAME, options.lease_seconds)
                self._client.before_request = self._elector.fence
                self._stack.push_async_callback(self._elector.release)
            if options.metrics_port:
                await self._serve_metrics()
            await self._stack.enter_async_context(self._manager.watching())
            try:
                async with asyncio.TaskGroup() as tasks:
                    if options.webhook is not None:
                        tasks.create_task(self._serve_webhook(own_client, options.webhook))
                    await (self._lead(tasks) if options.reconcile else asyncio.Future())
            except* (LeadershipLostError, UserError) as errors:
                raise UserError(str(errors.exceptions[0])) from None

    async def _lead(self, tasks: asyncio.TaskGroup) -> None:
        if self._elector is not None:
            has_predecessor = await self._elector.acquire()
            tasks.create_task(self._elector.hold())
            if has_predecessor:
                # Only a list proves that the caches hold the last leader's last writes.
                self._manager.caches.list_again()
        await self._manager.run()

    def _unready(self) -> list[str]:
        webhook = "" if self._webhook_is_up else "the webhook has no certificate yet"
        lease = self._elector.trouble if self._elector else ""
        return [*self._manager.unready(), *filter(None, (webhook, lease))]

    async def _serve_metrics(self) -> None:
        from aiohttp import web

        from kthena.controller.metrics import Metrics

        def leading() -> bool:
            return self._options.reconcile and (self._elector is None or self._elector.leading)

        metrics = Metrics(self._manager, self._client, self._registry, leading)

        async def ready(_: web.Request) -> web.Response:
            reasons = self._unready()
            return web.Response(status=503 if reasons else 200, text="\n".join([*(reasons or ["ok"]), ""]))

        async def scrape(_: web.Request) -> web.Response:
            return web.Response(body=metrics.text(), headers={"Content-Type": "text/plain; version=0.0.4"})

        await self._listen(self._options.metrics_port, {"GET /readyz": ready, "GET /metrics": scrape})

    async def _serve_webhook(self, client: Client, options: WebhookOptions) -> None:
        from kthena.controller.certificates import Certificates
        from kthena.controller.webhook import Webhook

        certificates = Certificates(client, self._namespace, options.service, options.secret, options.files)
        webhook = Webhook(self._manager.caches, self._registry, self._namespace, options.timeout)

        async def listen() -> None:
            await certificates.loaded.wait()
            # The second path is the one in upstream's webhook configuration.
            paths = (install.WEBHOOK_PATH, "/validate-workload-ai-v1alpha1-modelserving")
            routes = {f"POST {path}": webhook.handle for path in paths}
            await self._listen(options.port, routes, certificates.listener_context())
            self._webhook_is_up = True

        await asyncio.gather(certificates.run(), listen())

    async def _listen(self, port: int, routes: Mapping[str, Handler], tls: ssl.SSLContext | None = None) -> None:
        from aiohttp import web

        async def alive(_: web.Request) -> web.Response:
            return web.Response(text="ok\n")

        app = web.Application(client_max_size=_MAX_REQUEST_BYTES)
        for route, handler in {"GET /healthz": alive, **routes}.items():
            method, path = route.split()
            app.router.add_route(method, path, handler)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=1)
        await runner.setup()
        self._stack.push_async_callback(runner.cleanup)
        address = self._options.bind_address
        try:
            await web.TCPSite(runner, None if address == "*" else address, port, ssl_context=tls).start()
        except OSError as error:
            raise UserError(f"cannot listen on {address}, port {port}: {error.strerror}") from None
        log.info("serving %s on %s, port %d", ", ".join(route.split()[1] for route in routes), address, port)
