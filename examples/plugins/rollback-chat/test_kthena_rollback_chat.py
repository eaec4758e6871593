import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from kthena import Event
from kthena.testing import Rejected, check_contract, render

EXAMPLE = Path(__file__).with_name("example.yaml")


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
        self.send_response(self.server.status)
        self.end_headers()


@pytest.fixture
def chat():
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts, server.status = [], 200
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def rendered(chat):
    settings = {"url": f"http://127.0.0.1:{chat.server_port}/hooks/private?key=1"}
    return check_contract(EXAMPLE, settings={"rollback-chat": {"settings": settings}})


def test_only_the_end_of_a_rollback_is_posted_and_it_calls_nobody(chat):
    made = rendered(chat)

    for reason in ("PodFailed", "Held", "RollingBack", "RolledBack"):
        made.run_event_hooks(Event("Warning", reason, "b was rolled back to a: <!channel>"))

    assert chat.posts == [
        ("/hooks/private?key=1", {"text": "default/qwen: b was rolled back to a: &lt;!channel&gt;"}),
    ]


def test_a_refusal_is_reported_without_the_url(chat):
    chat.status = 403
    with pytest.raises(Rejected, match="gave status 403") as caught:
        rendered(chat).run_event_hooks(Event("Warning", "RolledBack", ""))
    assert "private" not in str(caught.value)


def test_the_operator_must_give_a_url():
    with pytest.raises(Rejected, match="has not given this plugin a url"):
        render(EXAMPLE)
