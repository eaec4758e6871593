"""A stand-in engine that runs in a pod. It streams a token every 50 ms and, as vLLM does, aborts on SIGTERM."""

import asyncio
import json
import os
import signal
import sys

from aiohttp import web

running = set()


async def health(request):
    return web.Response()


async def metrics(request):
    return web.Response(text=f"vllm:num_requests_running {len(running)}\nvllm:num_requests_waiting 0\n")


async def chat(request):
    def event(delta, finish_reason=None):
        chunk = {"model": sys.argv[1], "choices": [{"delta": delta, "finish_reason": finish_reason}]}
        return f"data: {json.dumps(chunk)}\n\n".encode()

    running.add(task := asyncio.current_task())
    try:
        asked = await request.json()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Pod": os.uname().nodename})
        await response.prepare(request)
        for token in range(asked.get("max_tokens", 10)):
            await response.write(event({"content": f"{token} "}))
            await asyncio.sleep(asked.get("seconds_per_token", 0.05))
        await response.write(event({}, "length") + b"data: [DONE]\n\n")
        return response
    finally:
        running.discard(task)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    app = web.Application()
    app.add_routes([web.get("/health", health), web.get("/metrics", metrics), web.post("/v1/chat/completions", chat)])
    web.run_app(app, port=8000, handle_signals=False)
