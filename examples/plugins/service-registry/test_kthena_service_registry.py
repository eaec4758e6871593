import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from kthena import Label
from kthena.testing import Rejected, check_contract, render

EXAMPLE = Path(__file__).with_name("example.yaml")
ENTRY, WORKER = "qwen-0-server-0-0", "qwen-0-server-0-1"


class Handler(BaseHTTPRequestHandler):
    def do_PUT(self):
        self.server.entries[self.path] = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.answer(201)

    def do_DELETE(self):
        self.answer(204 if self.server.entries.pop(self.path, None) else 404)

    def answer(self, status):
        self.send_response(self.server.status or (status if self.headers["Authorization"] == "Bearer key" else 401))
        self.end_headers()


@pytest.fixture
def registry():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.entries, server.status = {}, None
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def rendered(registry, worker_labels=None, settle=0, token="key"):
    serving = yaml.safe_load(EXAMPLE.read_text())
    serving["spec"]["plugins"][0]["config"]["settleSeconds"] = settle
    role = serving["spec"]["template"]["roles"][0]
    role |= {"workerReplicas": 1, "workerTemplate": role["entryTemplate"] | {"metadata": {"labels": worker_labels}}}
    settings = {"url": f"http://127.0.0.1:{registry.server_port}/endpoints/", "token": token}
    return check_contract(serving, settings={"service-registry": {"settings": settings}})


@pytest.mark.parametrize("ending", ["run_drain_hooks", "run_removed_hooks"])
def test_a_pod_is_listed_from_ready_until_its_drain_or_removal_however_often_the_hooks_run(registry, ending):
    made = rendered(registry)

    for _ in range(2):
        made.run_ready_hooks(ENTRY, ip="127.0.0.1")
    assert list(registry.entries.values()) == [
        {"namespace": "default", "service": "qwen", "role": "server", "address": "127.0.0.1", "port": 8000}
    ]
    assert next(iter(registry.entries)).startswith("/endpoints/uid-")

    for _ in range(2):
        getattr(made, ending)(ENTRY, ip="127.0.0.1")
    assert registry.entries == {}


def test_a_drain_gives_clients_time_to_notice(registry):
    made, began = rendered(registry, settle=0.5), time.monotonic()
    made.run_drain_hooks(ENTRY, ip="127.0.0.1")
    assert time.monotonic() - began >= 0.5


@pytest.mark.parametrize(("labels", "listed"), [({}, 0), ({Label.TAKES_REQUESTS: "true"}, 1)])
def test_a_worker_is_listed_only_if_it_takes_requests(registry, labels, listed):
    rendered(registry, labels).run_ready_hooks(WORKER, ip="127.0.0.1")
    assert len(registry.entries) == listed


@pytest.mark.parametrize(("hooks", "status"), [("run_ready_hooks", 404), ("run_removed_hooks", 503)])
def test_a_refusal_fails_the_hook_so_that_it_is_retried(registry, hooks, status):
    registry.status = status
    with pytest.raises(Rejected, match=f"the registry gave status {status}"):
        getattr(rendered(registry), hooks)(ENTRY, ip="127.0.0.1")


def test_the_operator_must_give_a_url_and_a_token_that_fits(registry):
    with pytest.raises(Rejected, match="has not given this plugin a url"):
        render(EXAMPLE)
    with pytest.raises(Rejected, match="must be printable ASCII") as caught:
        rendered(registry, token="private\n")
    assert "private" not in str(caught.value)
