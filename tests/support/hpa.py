"""Kubernetes' own HPA controller, and a stand-in for the metrics APIs that it reads."""

import ssl
from datetime import UTC, datetime

from aiohttp import web

from kthena import Kind, find_condition
from kthena.controller.certificates import generate
from kthena.k8s.kinds import POD
from kthena.sandbox.binaries import find_binaries
from kthena.sandbox.processes import Process, free_port
from kthena.state.pods import view_pod

API_SERVICE = Kind("apiregistration.k8s.io/v1", "APIService", "apiservices", namespaced=False)
VERSIONS = {"custom.metrics.k8s.io": "v1beta2", "external.metrics.k8s.io": "v1beta1"}


def start_hpa_controller(site):
    flags = ["--controllers=horizontalpodautoscaling", "--horizontal-pod-autoscaler-sync-period=200ms"]
    flags += ["--secure-port=0", "--leader-elect=false", f"--kubeconfig={site.box.kubeconfig}"]
    controller = Process("hpa-controller", [find_binaries()["kube-controller-manager"], *flags], site.box.folder)
    site.cleanup.callback(controller.stop, kill=True)


class MetricsApi:
    """On loopback, behind the API server. Each of `totals` is External, or is shared by the ready pods."""

    def __init__(self, site, folder, **totals):
        self._site, self.totals, port = site, totals, free_port()
        (folder / "both.pem").write_bytes(b"".join(generate("localhost", datetime.now(UTC))))
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(folder / "both.pem")
        site.api.run(self._start(port, tls))
        site.cleanup.callback(lambda: site.api.run(self._runner.cleanup()))
        spec = {"type": "ExternalName", "externalName": "localhost"}
        site.apply({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "metrics"}, "spec": spec})
        for group, version in VERSIONS.items():
            self._register(group, version, port)

    def _register(self, group, version, port):
        api, name = self._site.api, f"{version}.{group}"
        spec = {"group": group, "version": version, "groupPriorityMinimum": 100, "versionPriority": 100}
        spec["service"] = {"namespace": self._site.namespace, "name": "metrics", "port": port}
        body = {"metadata": {"name": name}, "spec": spec | {"insecureSkipTLSVerify": True}}
        api.run(api.client.create(API_SERVICE, None, body))
        self._site.cleanup.callback(api.delete, API_SERVICE, name)
        self._site.until(
            lambda: (find_condition(api.get(API_SERVICE, name), "Available") or {}).get("status") == "True", name
        )

    async def _start(self, port, tls):
        app = web.Application()
        app.router.add_get("/apis/{group}/{version}", self._discovery)
        app.router.add_get("/apis/{group}/{version}/namespaces/{namespace}/{metric}", self._external)
        app.router.add_get("/apis/{group}/{version}/namespaces/{namespace}/pods/{any}/{metric}", self._of_pods)
        self._runner = web.AppRunner(app, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", port, ssl_context=tls).start()

    async def _discovery(self, request):
        resources = [{"name": name, "kind": "MetricValueList", "verbs": ["get"]} for name in self.totals]
        return web.json_response({"kind": "APIResourceList", "groupVersion": _version(request), "resources": resources})

    async def _external(self, request):
        name = request.match_info["metric"]
        return _list(request, "ExternalMetricValueList", [{"metricName": name, "value": str(self.totals[name])}])

    async def _of_pods(self, request):
        name, query = request.match_info["metric"], {"labelSelector": request.query["labelSelector"]}
        listed = await self._site.api.client.request("GET", POD.path(self._site.namespace), params=query)
        ready = [pod["metadata"]["name"] for pod in listed["items"] if view_pod(pod).ready]
        each = {"metric": {"name": name}, "value": f"{1000 * self.totals[name] // max(1, len(ready))}m"}
        return _list(request, "MetricValueList", [each | {"describedObject": {"name": pod}} for pod in ready])


def _version(request):
    return "{group}/{version}".format(**request.match_info)


def _list(request, kind, items):
    items = [each | {"timestamp": datetime.now(UTC).isoformat()} for each in items]
    return web.json_response({"apiVersion": _version(request), "kind": kind, "items": items})
