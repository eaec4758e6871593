"""request-drain, against loopback servers that answer as the engines do."""

import gzip
import socket
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kthena import Label
from kthena.testing import Rejected, render
from plugins_builtin.request_drain import polling
from tests.support.specs import plugin, role, serving, template

ENTRY, WORKER = "llm-0-server-0-0", "llm-0-server-0-1"


def vllm(running=0, waiting=0):
    """Two data-parallel ranks, of which the first is idle."""
    return f"""# HELP vllm:num_requests_running Number of requests in model execution batches.
# TYPE vllm:num_requests_running gauge
vllm:num_requests_running{{engine="0",model_name="a b}} 7"}} 0.0
vllm:num_requests_running{{engine="1",model_name="a b}} 7"}} {running}
vllm:num_requests_waiting{{engine="1",model_name="m"}} {waiting}
vllm:num_requests_waiting{{engine="0",model_name="m"}} 0.0
vllm:num_requests_running_total 9
vllm:request_success_total{{engine="0",finished_reason="stop"}} 12.0
"""


def sglang(**queues):
    gauges = {"running_reqs": 0, "queue_reqs": 0, "retracted_reqs": 3} | queues
    return "".join(f'sglang:num_{name}{{tp_rank="0",dp_rank="1"}} {value}\n' for name, value in gauges.items())


def llama_cpp(processing=0, deferred=0):
    return f"llamacpp:requests_processing {processing}\nllamacpp:requests_deferred {deferred}"


class Handler(BaseHTTPRequestHandler):
    """Gives the server's pages in turn, and the last for ever. A page is text, a status, or a function that writes."""

    def do_GET(self):
        server = self.server
        server.seen.append(self.path)
        page = server.pages.pop(0) if len(server.pages) > 1 else server.pages[0]
        self.send_response(page if isinstance(page, int) else 200)
        for header in server.headers.items():
            self.send_header(*header)
        self.end_headers()
        with suppress(ConnectionError):
            if callable(page):
                page(self)
            elif isinstance(page, str):
                self.wfile.write(page.encode())

    def log_message(self, *_):
        pass


@contextmanager
def stand_in(host="127.0.0.1"):
    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    with Server((host, 0), Handler) as server:
        server.seen, server.pages, server.headers = [], [vllm()], {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(polling, "POLL_SECONDS", 0.001)
    with stand_in() as server:
        yield server


def drain(engine, ip="127.0.0.1", **config):
    manifest = serving(plugins=[plugin("request-drain", port=engine.server_port, **config)])
    render(manifest).run_drain_hooks(ENTRY, ip=ip)


SGLANG_QUEUES = (
    *("running_reqs", "queue_reqs", "grammar_queue_reqs"),
    *("prefill_prealloc_queue_reqs", "prefill_bootstrap_queue_reqs", "prefill_inflight_queue_reqs"),
    *("decode_prealloc_queue_reqs", "decode_transfer_queue_reqs", "decode_host_receive_queue_reqs"),
)
LOADS = {
    "vllm running": (vllm(running=2), vllm()),
    "vllm waiting": (vllm(waiting=1), vllm()),
    "llama.cpp processing": (llama_cpp(processing=1), llama_cpp()),
    "llama.cpp deferred": (llama_cpp(deferred=1), llama_cpp()),
    **{f"sglang {queue}": (sglang(**{queue: 1}), sglang()) for queue in SGLANG_QUEUES},
}


@pytest.mark.parametrize(("busy", "idle"), LOADS.values(), ids=LOADS)
def test_it_waits_until_two_readings_in_a_row_show_no_request(engine, busy, idle):
    engine.pages = [busy, idle, busy, idle]
    drain(engine)
    assert engine.seen == ["/metrics"] * 5


def test_a_named_metric_takes_the_place_of_the_engines(engine):
    engine.pages = [vllm() + 'in_flight{a="b"} 1\n', vllm(running=5) + 'in_flight{a="b"} 0\n']
    drain(engine, metric="in_flight")
    assert len(engine.seen) == 3
    with pytest.raises(Rejected, match=r"has no in_flite; check config\.metric"):
        drain(engine, metric="in_flite")


def test_a_gauge_is_found_anywhere_in_a_long_page(engine):
    histograms = 'vllm:e2e_request_latency_seconds_bucket{le="1"} 5\n' * 40_000
    engine.pages = [vllm() + histograms + vllm(running=1), histograms + vllm()]
    drain(engine)
    assert len(engine.seen) == 3


def test_an_engine_that_stays_busy_is_waited_for_until_the_timeout(engine):
    engine.pages = [vllm(running=1)]
    with pytest.raises(Rejected, match=r"did not drain the pod within 0\.1 s"):
        drain(engine, timeoutSeconds=0.1)


def endless(piece):
    def write(handler):
        while True:
            handler.wfile.write(piece * 4096)

    return write


FAULTS = {
    "sglang without the flag": (404, "status 404; start SGLang with --enable-metrics"),
    "llama.cpp without the flag": (501, "status 501; .*llama.cpp with --metrics"),
    "vllm without stats": ("process_open_fds 7\n", "has no request gauge .* without --disable-log-stats"),
    "only a queue": ("vllm:num_requests_waiting 0\n", "has no request gauge"),
    "a key": (401, "status 401; no credentials are sent"),
    "a sidecar with no engine": (502, "status 502; see the pod's log"),
    "not a number": ("vllm:num_requests_running private\n", "is not Prometheus text"),
    "open labels": ('vllm:num_requests_running{private="\n', "is not Prometheus text"),
    "NaN": (vllm(running="NaN"), "not a count"),
    "values that cancel": (vllm(running=1, waiting=-1), "not a count"),
    "no end": (endless(b"other 1\n"), "too large"),
    "no end of line": (endless(b"private"), "too large"),
    "too many series": ("vllm:num_requests_running 0\n" * 20_000, "too large"),
}


@pytest.mark.parametrize(("page", "message"), FAULTS.values(), ids=FAULTS)
def test_metrics_that_cannot_be_used_are_reported_with_what_to_do(engine, page, message):
    engine.pages = [page]
    with pytest.raises(Rejected, match=f"/metrics on port {engine.server_port} .*{message}") as caught:
        drain(engine)
    assert "private" not in str(caught.value)


def test_a_compressed_page_is_not_unpacked(engine):
    engine.headers = {"Content-Encoding": "gzip"}
    engine.pages = [lambda handler: handler.wfile.write(gzip.compress(vllm().encode()))]
    with pytest.raises(Rejected, match="has no request gauge"):
        drain(engine)


def test_an_answer_that_stalls_or_is_cut_short_is_reported(engine, monkeypatch):
    engine.headers = {"Content-Length": "9999"}
    with pytest.raises(Rejected, match="gave a broken answer"):
        drain(engine)
    monkeypatch.setattr(polling, "READ_SECONDS", 0.05)
    engine.pages = [lambda handler: handler.rfile.read()]
    with pytest.raises(Rejected, match=r"no whole answer within 0\.05 s"):
        drain(engine)


def test_a_closed_port_or_a_missing_address_is_reported(engine):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        rendered = render(serving(plugins=[plugin("request-drain", port=closed.getsockname()[1])]))
        with pytest.raises(Rejected, match=r"cannot be reached; set config\.port"):
            rendered.run_drain_hooks(ENTRY, ip="127.0.0.1")
    for ip, message in (("", "has no IP address"), ("localhost", "does not appear to be an IPv4 or IPv6 address")):
        with pytest.raises(Rejected, match=message):
            drain(engine, ip=ip)
    assert engine.seen == []


def test_no_redirect_or_proxy_leads_away_from_the_pod(engine, monkeypatch):
    with stand_in() as other:
        elsewhere = f"http://127.0.0.1:{other.server_port}"
        monkeypatch.setenv("http_proxy", elsewhere)
        monkeypatch.setenv("no_proxy", "")
        engine.pages, engine.headers = [307], {"Location": f"{elsewhere}/metrics"}
        with pytest.raises(Rejected, match="status 307; redirects are not followed"):
            drain(engine)
    assert other.seen == []


@pytest.mark.usefixtures("engine")
def test_a_pod_may_have_an_ipv6_address():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with stand_in("::1") as engine:
        drain(engine, ip="::1")
    assert len(engine.seen) == 2


@pytest.mark.parametrize(("labels", "readings"), [({}, 0), ({Label.TAKES_REQUESTS: "true"}, 2)])
def test_a_worker_is_asked_only_if_it_takes_requests(engine, labels, readings):
    server = role(workers=1, workerTemplate=template() | {"metadata": {"labels": labels}})
    manifest = serving(server, plugins=[plugin("request-drain", port=engine.server_port)])
    render(manifest).run_drain_hooks(WORKER, ip="127.0.0.1")
    assert len(engine.seen) == readings


@pytest.mark.parametrize("config", [{"port": 0}, {"timeoutSeconds": 0}, {"metric": 'up{job="a"}'}, {"metric": "a\n"}])
def test_bad_config_is_refused(config):
    with pytest.raises(Rejected, match=rf"config\.{next(iter(config))}"):
        render(serving(plugins=[plugin("request-drain", **config)]))


def test_the_controller_holds_a_pod_until_its_engine_is_idle(engine, site):
    def deploy(replicas, **config):
        site.apply(serving(replicas=replicas, plugins=[plugin("request-drain", port=engine.server_port, **config)]))

    # Every pod of the sandbox has the address 127.0.0.1.
    site.up(serving(replicas=2))
    before = site.uids()
    deploy(2, timeoutSeconds=200)
    site.settled()
    assert (site.uids(), engine.seen) == (before, [])

    engine.pages = [404]
    deploy(1)
    assert "--enable-metrics" in site.condition("Reconciled", False, "PluginFailed")["message"]
    engine.pages, asked = [vllm(running=1)], len(engine.seen)
    site.until(lambda: len(engine.seen) > asked + 2, "three more readings")
    assert site.uids() == before and not any("deletionTimestamp" in pod["metadata"] for pod in site.pods().values())

    engine.pages = [vllm()]
    site.until(lambda: site.uids() == {ENTRY: before[ENTRY]}, "the idle pod to go")
    site.condition("Reconciled", True)
    assert site.events("DrainTimedOut") == []
