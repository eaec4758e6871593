"""A steady stream of streamed chat completions, each counted as whole, refused or cut."""

import asyncio
import json
import threading
from collections import Counter
from dataclasses import dataclass
from urllib.parse import urlsplit

import aiohttp

QUESTION = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}


@dataclass(frozen=True)
class Answer:
    """`refused`: no answer began. `cut`: one began and did not reach its end."""

    verdict: str
    pieces: tuple[str, ...] = ()
    model: str = ""
    cause: str = ""
    pod: str = ""
    """Which pod gave a whole answer, if it says so."""

    @property
    def text(self):
        return "".join(self.pieces)


async def _ask(session, url, body):
    verdict, pieces, model = "refused", [], ""
    try:
        async with session.post(url, json=body | {"stream": True}, allow_redirects=False) as response:
            if response.status != 200:
                return Answer(verdict, cause=f"HTTP {response.status}")
            verdict, finished, done = "cut", False, False
            async for line in response.content:
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    done = True
                elif line.startswith(b"data:"):
                    chunk = json.loads(data)
                    model = chunk.get("model", model)
                    for choice in chunk.get("choices", ()):
                        pieces += filter(None, [choice["delta"].get("content")])
                        # An engine that aborts an answer may still close the stream in good order.
                        finished = finished or choice.get("finish_reason") in ("stop", "length")
            if finished and done:
                return Answer("whole", tuple(pieces), model, pod=response.headers.get("X-Pod", ""))
            return Answer(verdict, tuple(pieces), model, "it ended early")
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        return Answer(verdict, tuple(pieces), model, type(error).__name__)


def _session(url, timeout):
    assert urlsplit(url).hostname == "127.0.0.1", "load goes to loopback alone"
    # A connection for each request, so that nothing queues in the client or is retried by it.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=timeout))


def ask(url, timeout=30, **body):
    async def once():
        async with _session(url, timeout) as session:
            return await _ask(session, url, QUESTION | body)

    return asyncio.run(once())


class Load:
    """Sends while its `with` block runs, on a fixed schedule that slow answers do not hold back.

    It stops by itself after `seconds`. That fails the block, whose end it then has not seen.
    """

    def __init__(self, url, *, rate=20, seconds=180, timeout=30, **body):
        self._url, self._rate, self._timeout, self._body = url, rate, timeout, QUESTION | body
        self._limit, self._stop = int(rate * seconds), threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._send()), daemon=True)
        self.sent = 0
        self.answers = []

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, error, *_):
        self._stop.set()
        self._thread.join()
        if error is None:
            assert self.sent < self._limit, "the load ran out before the test ended"
            assert 0 < self.sent == len(self.answers), "the load generator failed"

    @property
    def verdicts(self):
        return Counter(answer.verdict for answer in self.answers)

    @property
    def failures(self):
        return Counter(f"{each.verdict}: {each.cause}" for each in self.answers if each.verdict != "whole")

    async def _send(self):
        async def one():
            self.answers.append(await _ask(session, self._url, self._body))

        clock = asyncio.get_running_loop().time
        async with _session(self._url, self._timeout) as session, asyncio.TaskGroup() as requests:
            start = clock()
            while self.sent < self._limit and not self._stop.is_set():
                requests.create_task(one())
                self.sent += 1
                await asyncio.sleep(start + self.sent / self._rate - clock())
