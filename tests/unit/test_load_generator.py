"""The load generator is the judge of the real-node tests, so each of its verdicts is tested here."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from kthena.sandbox.processes import free_port
from kthena.testing import wait_for
from tests.support.load import Load, ask


def event(content=None, finish_reason=None):
    choice = {"delta": {"content": content}, "finish_reason": finish_reason}
    return f"data: {json.dumps({'model': 'm', 'choices': [choice]})}\n\n"


DONE = "data: [DONE]\n\n"
STREAMS = {
    "/whole": event("Pa") + event("ris") + event(finish_reason="stop") + DONE,
    "/no-end": event("Pa") + event(finish_reason="stop"),
    "/aborted": event("Pa") + event(finish_reason="abort") + DONE,
    "/error": event("Pa") + 'data: {"error": "shutting down"}\n\n' + DONE,
    "/mid-event": event("Pa") + event("ris")[:20],
    "/stalled": event("Pa"),
}


@pytest.fixture(scope="module")
def url():
    over = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200 if self.path in STREAMS else 503)
            self.end_headers()
            self.wfile.write(STREAMS.get(self.path, "").encode())
            if self.path == "/stalled":
                over.wait()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        over.set()
        server.shutdown()


@pytest.mark.parametrize("path", STREAMS)
def test_only_a_finished_answer_is_whole(url, path):
    answer = ask(url + path, timeout=2 if path == "/stalled" else 30)

    assert (answer.verdict, answer.text) == (("whole", "Paris") if path == "/whole" else ("cut", "Pa"))


def test_an_error_status_and_a_closed_port_are_refusals(url):
    assert (ask(f"{url}/busy").verdict, ask(f"{url}/busy").cause) == ("refused", "HTTP 503")
    assert ask(f"http://127.0.0.1:{free_port()}").verdict == "refused"


def test_every_request_is_counted(url):
    with Load(f"{url}/no-end", rate=100) as load:
        wait_for(lambda: load.sent >= 10)

    assert load.failures == {"cut: it ended early": load.sent}


def test_it_stops_at_its_bound_and_says_that_it_saw_only_a_part(url):
    load = Load(f"{url}/whole", rate=100, seconds=0.1)

    with pytest.raises(AssertionError, match="ran out"), load:
        wait_for(lambda: len(load.answers) == 10)

    assert load.verdicts == {"whole": 10}
