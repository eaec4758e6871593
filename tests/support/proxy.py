"""A loopback proxy in front of the sandbox's API server, which spoils the requests that a test chooses."""

import asyncio
import ssl
import time
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from kthena.sandbox.control_plane import CONTROLLER_USER
from kthena.sandbox.processes import free_port


@dataclass
class Seen:
    at: float
    method: str
    path: str
    query: dict
    authorization: str
    fault: object = None


class Proxy:
    """`decide(seen)` gives a request's fault: an HTTP status, "lose-reply", "hang", or None to let it through."""

    def __init__(self, box):
        self._box, self.port = box, free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.decide = lambda seen: None
        self.seen = []
        self._watches = {}
        box.api.run(self._start())

    def kubeconfig(self, **options):
        return self._box.plane.kubeconfig(CONTROLLER_USER, name=f"proxy-{self.port}", server=self.url, **options)

    def close(self):
        self._box.api.run(self._stop())

    def watches(self, resource):
        return [watch for watch, (path, _) in list(self._watches.items()) if path.endswith(f"/{resource}")]

    def spoil_watches(self, resource, how):
        """Of those open now, at their next event: "silent" passes nothing more, "cut" ends mid-line, "gone" is 410."""
        open_now = self.watches(resource)
        for watch in open_now:
            self._watches[watch] = (resource, how)
        return open_now

    def count(self, method, resource, **query):
        return sum(
            each.method == method and f"/{resource}" in each.path and query.items() <= each.query.items()
            for each in self.seen
        )

    async def _start(self):
        tls = ssl.create_default_context(cafile=self._box.plane.certificate)
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        connector = aiohttp.TCPConnector(ssl=tls, limit=0)
        self._session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", self.port).start()

    async def _stop(self):
        await self._runner.cleanup()
        await self._session.close()

    async def _handle(self, request):
        headers = {key: request.headers.get(key, "") for key in ("Authorization", "Content-Type")}
        seen = Seen(time.monotonic(), request.method, request.path, dict(request.query), headers["Authorization"])
        self.seen.append(seen)
        fault = seen.fault = self.decide(seen)
        if fault == "hang":
            await asyncio.Future()
        if fault == 429:
            # As the server words its own overload.
            return web.Response(text="Too many requests", status=fault, headers={"Retry-After": "1"})
        if isinstance(fault, int):
            return web.json_response({"message": "injected"}, status=fault)
        url, body = self._box.plane.server + request.path_qs, await request.read()
        async with self._session.request(request.method, url, data=body, headers=headers) as answer:
            if "watch" in request.query and answer.ok:
                return await self._relay(request, answer)
            response = web.Response(body=await answer.read(), status=answer.status)
        if fault == "lose-reply":
            request.transport.abort()
        return response

    async def _relay(self, request, answer):
        response = web.StreamResponse()
        await response.prepare(request)
        self._watches[watch := object()] = (request.path, None)
        try:
            async for chunk in answer.content.iter_any():
                how = self._watches[watch][1]
                if how == "cut":
                    await response.write(chunk[: min(100, len(chunk) // 2)])
                    request.transport.close()
                elif how == "gone":
                    await response.write(b'{"type":"ERROR","object":{"code":410,"message":"too old"}}\n')
                elif how is None:
                    await response.write(chunk)
                if how in ("cut", "gone"):
                    break
        finally:
            del self._watches[watch]
        return response


class Tunnel:
    """An HTTP CONNECT proxy that leads to the sandbox's API server and nowhere else."""

    def __init__(self, box):
        self._box, self.asked = box, []
        self._server = box.api.run(asyncio.start_server(self._handle, "127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def close(self):
        self._server.get_loop().call_soon_threadsafe(self._server.close)

    async def _handle(self, reader, writer):
        self.asked.append((await reader.readuntil(b"\r\n\r\n")).decode().split()[:2])
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", self._box.plane.port)
        writer.write(b"HTTP/1.1 200 OK\r\n\r\n")

        async def pump(source, sink):
            while data := await source.read(65536):
                sink.write(data)
            sink.close()

        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer), return_exceptions=True)
