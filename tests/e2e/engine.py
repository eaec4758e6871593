"""A stand-in engine that runs in a pod. It streams a token every 50 ms, and finishes its answers after SIGTERM."""

import asyncio
import json
import sys

from aiohttp import web


async def health(request):
    return web.Response()


async def chat(request):
    def event(delta, finish_reason=None):
        chunk = {"model": sys.argv[1], "choices": [{"delta": delta, "finish_reason": finish_reason}]}
        return f"data: {json.dumps(chunk)}\n\n".encode()

    tokens = (await request.json()).get("max_tokens", 10)
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for token in range(tokens):
        await response.write(event({"content": f"{token} "}))
        await asyncio.sleep(0.05)
    await response.write(event({}, "length") + b"data: [DONE]\n\n")
    return response


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.get("/health", health), web.post("/v1/chat/completions", chat)])
    web.run_app(app, port=8000)
