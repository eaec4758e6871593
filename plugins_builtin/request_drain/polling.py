"""Reads one pod's `/metrics` until its engine is idle.

The requests leave from the controller, and a tenant's container answers them. So they go to the pod's address only,
and the time and memory that an answer may take are bounded.
"""

import asyncio
from ipaddress import IPv4Address, IPv6Address

import aiohttp
from yarl import URL

from plugins_builtin.request_drain.gauges import HOW_TO_ENABLE, Gauges, MetricsError

POLL_SECONDS = 1.0
# Gauges follow an engine's steps, so one zero may miss a request that has just come in or is between two queues.
IDLE_READINGS = 2
# llama.cpp answers only between two batches.
READ_SECONDS = 10.0
# vLLM repeats its histograms for each data-parallel rank.
MAX_PAGE_BYTES = 16 * 2**20
MAX_KEPT_BYTES = 256 * 2**10


async def wait_until_idle(address: IPv4Address | IPv6Address, port: int, metric: str | None) -> None:
    url, gauges = URL.build(scheme="http", host=str(address), port=port, path="/metrics"), Gauges(metric)
    async with aiohttp.ClientSession(
        trust_env=False,
        auto_decompress=False,
        headers={"Accept": "text/plain", "Accept-Encoding": "identity"},
        timeout=aiohttp.ClientTimeout(total=READ_SECONDS),
    ) as session:
        idle = 0
        while True:
            idle = 0 if await _requests(session, url, gauges) else idle + 1
            if idle == IDLE_READINGS:
                return
            await asyncio.sleep(POLL_SECONDS)


async def _requests(session: aiohttp.ClientSession, url: URL, gauges: Gauges) -> float:
    try:
        async with session.get(url, allow_redirects=False) as answer:
            if answer.status != 200:
                raise MetricsError(f"gave status {answer.status}; {_advice(answer.status)}")
            return gauges.requests(await _read(answer.content, gauges))
    except MetricsError as error:
        cause = str(error)
    except TimeoutError:
        cause = f"gave no whole answer within {READ_SECONDS:g} s; check that network policies let the controller in"
    except aiohttp.ClientConnectorError:
        cause = "cannot be reached; set config.port to the engine's, which must listen on the pod's address"
    except aiohttp.ClientError as error:
        cause = f"gave a broken answer ({type(error).__name__}); config.port must serve plain HTTP"
    raise MetricsError(f"/metrics on port {url.port} {cause}")


def _advice(status: int) -> str:
    if 300 <= status < 400:
        return "redirects are not followed, so set config.port to where the metrics are"
    if status in (401, 403):
        return "no credentials are sent, so serve the metrics without a key"
    return HOW_TO_ENABLE if status in (404, 501) else "see the pod's log"


async def _read(content: aiohttp.StreamReader, gauges: Gauges) -> bytes:
    kept, unfinished, size = b"", b"", 0
    async for chunk in content.iter_any():
        lines, _, unfinished = (unfinished + chunk).rpartition(b"\n")
        kept, size = kept + gauges.select(lines), size + len(chunk)
        if size > MAX_PAGE_BYTES or len(kept) + len(unfinished) > MAX_KEPT_BYTES:
            raise MetricsError("is too large to read; check config.port and config.metric")
    return kept + gauges.select(unfinished)
