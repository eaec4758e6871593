import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from kthena import Plugin, hookimpl
from kthena.testing import Rejected, check_contract, render

EXAMPLE = Path(__file__).with_name("example.yaml")
ENTRY = "qwen-0-server-0-0"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append((self.path, json.loads(body or "null")))
        if self.server.status is None:
            # Says nothing until the client hangs up.
            self.rfile.read()
            return
        self.send_response(self.server.status)
        self.send_header("Location", self.server.location)
        self.end_headers()

    do_GET = do_POST


@contextmanager
def stand_in():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.status, server.location = [], 200, ""
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def engine():
    with stand_in() as server:
        yield server


def manifest(engine, **config):
    serving = yaml.safe_load(EXAMPLE.read_text())
    serving["spec"]["plugins"][0]["config"] |= {"port": engine.server_port, **config}
    return serving


def test_the_entry_pod_gets_the_requests_and_a_worker_none(engine):
    serving = manifest(engine)
    role = serving["spec"]["template"]["roles"][0]
    role |= {"workerReplicas": 1, "workerTemplate": role["entryTemplate"]}
    rendered = check_contract(serving)

    rendered.run_ready_hooks("qwen-0-server-0-1", ip="127.0.0.1")
    assert engine.seen == []
    rendered.run_ready_hooks(ENTRY, ip="127.0.0.1")
    assert engine.seen == [("/v1/completions", {"model": "Qwen/Qwen3-8B", "prompt": "Hello", "max_tokens": 8})] * 2


@pytest.mark.parametrize(("status", "timeout", "message"), [(503, 30, "gave status 503"), (None, 0.05, "timed out")])
def test_an_engine_that_fails_or_hangs_fails_the_hook(engine, status, timeout, message):
    engine.status = status
    with pytest.raises(Rejected, match=message):
        render(manifest(engine, timeoutSeconds=timeout)).run_ready_hooks(ENTRY, ip="127.0.0.1")


def test_no_redirect_proxy_or_path_leads_away_from_the_pod(engine, monkeypatch):
    with stand_in() as other:
        elsewhere = f"127.0.0.1:{other.server_port}"
        monkeypatch.setenv("http_proxy", f"http://{elsewhere}")
        monkeypatch.setenv("no_proxy", "")
        engine.status, engine.location = 302, f"http://{elsewhere}/"

        for path in ("/v1/completions", f"//{elsewhere}/"):
            with pytest.raises(Rejected, match="gave status 302"):
                render(manifest(engine, path=path)).run_ready_hooks(ENTRY, ip="127.0.0.1")
        for path in (f"@{elsewhere}/", f"http://{elsewhere}/", "/a b", "/a\n"):
            with pytest.raises(Rejected, match=r"config\.path"):
                render(manifest(engine, path=path))

    assert (len(engine.seen), other.seen) == (2, [])


def test_a_pod_on_the_host_network_is_refused(engine):
    class HostNetwork(Plugin):
        @hookimpl
        def on_pod_create(self, pod):
            pod["spec"]["hostNetwork"] = True

    written, shaped = manifest(engine), manifest(engine)
    written["spec"]["template"]["roles"][0]["entryTemplate"]["spec"]["hostNetwork"] = True
    shaped["spec"]["plugins"].append({"name": "host-network"})

    with pytest.raises(Rejected, match=r"entryTemplate\.spec\.hostNetwork: warm-up sends nothing"):
        render(written)
    rendered = render(shaped, {"host-network": HostNetwork})
    with pytest.raises(Rejected, match="on_pod_ready: warm-up sends nothing"):
        rendered.run_ready_hooks(ENTRY, ip="127.0.0.1")
    assert engine.seen == []


def test_a_scope_of_workers_is_refused(engine):
    serving = manifest(engine)
    serving["spec"]["plugins"][0]["scope"] = {"target": "Worker"}
    with pytest.raises(Rejected, match="only entry pods are warmed up"):
        render(serving)
