"""An admission webhook on loopback for one namespace's new pods, as a tenant might run."""

import asyncio
import base64
import ssl
from datetime import UTC, datetime

from aiohttp import web

from kthena.client.client import ApiError
from kthena.controller.certificates import WEBHOOK_CONFIGURATION, generate
from kthena.k8s.kinds import POD
from kthena.sandbox.processes import free_port
from kthena.testing import wait_for

THROTTLE = {"allowed": False, "status": {"code": 429, "message": "slow down", "details": {"retryAfterSeconds": 30}}}


class Admission:
    """It answers each review with `answer`, or holds it while that is `None`. It goes away with `close`."""

    def __init__(self, api, namespace, folder):
        self._api, self._name, port = api, f"{namespace}.example.com", free_port()
        self.answer = {"allowed": False}
        self.reviews = self.held = self.given_up = 0
        certificate, key = generate("localhost", datetime.now(UTC))
        (folder / "both.pem").write_bytes(certificate + key)
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(folder / "both.pem")
        api.run(self._start(port, tls))
        webhook = {
            "name": self._name,
            "clientConfig": {"url": f"https://localhost:{port}/", "caBundle": base64.b64encode(certificate).decode()},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
            "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "timeoutSeconds": 30,
        }
        api.run(
            api.client.create(WEBHOOK_CONFIGURATION, None, {"metadata": {"name": self._name}, "webhooks": [webhook]})
        )
        wait_for(lambda: self._is_called(namespace), "the webhook to be called")
        self.reviews = 0

    def close(self):
        self.answer = {"allowed": True}
        self._api.delete(WEBHOOK_CONFIGURATION, self._name)
        self._api.run(self._runner.cleanup())

    def _is_called(self, namespace):
        pod = {"metadata": {"name": "probe"}, "spec": {"containers": [{"name": "main", "image": "any"}]}}
        try:
            self._api.run(self._api.client.create(POD, namespace, pod, dry_run=True))
        except ApiError:
            return self.reviews
        return False

    async def _start(self, port, tls):
        self._runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True), shutdown_timeout=1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port, ssl_context=tls).start()

    async def _handle(self, request):
        review = await request.json()
        self.reviews += 1
        self.held += 1
        try:
            while self.answer is None:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        except asyncio.CancelledError:
            self.given_up += 1
            raise
        finally:
            self.held -= 1
        response = self.answer | {"uid": review["request"]["uid"]}
        return web.json_response({"apiVersion": review["apiVersion"], "kind": review["kind"], "response": response})
