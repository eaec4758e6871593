import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import pytest
import yaml

from kthena.testing import Rejected, check_contract, render

EXAMPLE = Path(__file__).with_name("example.yaml")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        form = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.server.seen.append((self.path, self.headers["Authorization"], form["query"][0]))
        self.send_response(self.server.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Location", "/moved")
        self.end_headers()
        self.wfile.write(json.dumps(self.server.answer).encode())


@pytest.fixture
def prometheus():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.seen, server.status, server.answer = [], 200, vector()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def result(kind, value):
    return {"status": "success", "data": {"resultType": kind, "result": value}}


def vector(*values):
    return result("vector", [{"metric": {}, "value": [0, value]} for value in values])


def settings(prometheus, token="secret"):
    return {"prometheus-gate": {"settings": {"url": f"http://127.0.0.1:{prometheus.server_port}/p/", "token": token}}}


def manifest(**config):
    serving = yaml.safe_load(EXAMPLE.read_text())
    serving["spec"]["plugins"][1]["config"] |= config
    return serving


def test_the_query_names_the_revision_and_carries_the_operators_token(prometheus):
    rendered = check_contract(EXAMPLE, settings=settings(prometheus))

    rendered.run_rollout_checks()

    ((path, authorization, query),) = prometheus.seen
    assert (path, authorization) == ("/p/api/v1/query", "Bearer secret")
    assert f'{{namespace="default", model_serving="qwen", revision="{rendered.status["updateRevision"]}"}}' in query
    assert "secret" not in json.dumps(rendered.objects)


@pytest.mark.parametrize(
    ("answer", "passed", "message"),
    [
        (vector("1", "2"), True, "within bounds"),
        (vector("NaN", "1.5"), True, "within bounds"),
        (result("scalar", [0, "1.5"]), True, "within bounds"),
        (vector("1.5", "2.5"), False, "gave 2.5, above the maximum of 2"),
        (vector("+Inf"), False, "gave inf, above"),
        (vector("0.5", "1.5"), False, "gave 0.5, below the minimum of 1"),
        (vector(), None, "no data"),
        (vector("NaN"), None, "no data"),
    ],
)
def test_every_series_must_be_within_bounds(prometheus, answer, passed, message):
    prometheus.answer = answer

    (check,) = render(manifest(min=1), settings=settings(prometheus)).run_rollout_checks()

    assert check.passed is passed
    assert message in check.message


@pytest.mark.parametrize(
    ("status", "answer", "message"),
    [
        (400, {"status": "error", "error": "parse error"}, "refused the query: parse error"),
        (401, {}, "gave status 401"),
        (307, {}, "gave status 307"),
        (200, result("matrix", []), "one number for each series"),
        (200, vector(*["1"] * 40_000), "too many series"),
    ],
)
def test_no_answer_is_an_error_and_never_a_verdict(prometheus, status, answer, message):
    prometheus.status, prometheus.answer = status, answer

    with pytest.raises(Rejected, match=message):
        render(EXAMPLE, settings=settings(prometheus)).run_rollout_checks()
    assert len(prometheus.seen) == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"query": 'up{revision="$revison"}'}, r"\$revison is not"),
        ({"max": None}, "give min, max or both"),
        ({"min": 3}, "min is above max"),
        ({"url": "x"}, "config.url: unknown field"),
    ],
)
def test_bad_config_is_refused(prometheus, config, message):
    with pytest.raises(Rejected, match=message):
        render(manifest(**config), settings=settings(prometheus))


def test_a_gate_that_could_not_work_is_refused(prometheus):
    with pytest.raises(Rejected, match="has not given this plugin a url"):
        render(EXAMPLE)
    with pytest.raises(Rejected, match="token: must be printable") as refusal:
        render(EXAMPLE, settings=settings(prometheus, token="hunter2\n"))
    assert "hunter2" not in str(refusal.value)

    alone = manifest()
    del alone["spec"]["plugins"][0]
    with pytest.raises(Rejected, match="gates nothing"):
        render(alone, settings=settings(prometheus))
