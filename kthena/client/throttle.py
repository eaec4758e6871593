"""When a request may be sent: after its turn under the rate limit, and after the pause that a 429 has asked for."""

import asyncio
import time

_MAX_PAUSE_SECONDS = 60


class Throttle:
    def __init__(self) -> None:
        self._interval = self._burst_seconds = self._next_turn = 0.0
        self._paused_until = 0.0
        self._refused: dict[tuple[str, str], tuple[float, str]] = {}

    def limit_rate(self, per_second: float, burst: int) -> None:
        """0 for no limit."""
        self._interval = 1 / per_second if per_second else 0.0
        self._burst_seconds = (burst - 1) * self._interval

    async def unpaused(self) -> None:
        while (pause := self._paused_until - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(pause)

    async def turn(self) -> None:
        await self.unpaused()
        if self._interval:
            turn = max(self._next_turn, time.monotonic() - self._burst_seconds)
            self._next_turn = turn + self._interval
            if (wait := turn - time.monotonic()) > 0:
                await asyncio.sleep(wait)

    def pause_all(self, seconds: int) -> None:
        self._paused_until = time.monotonic() + min(_MAX_PAUSE_SECONDS, seconds)

    def refuse(self, method: str, collection: str, seconds: int, message: str) -> None:
        """Such requests fail for that long without being sent, so that nothing waits for them."""
        now = time.monotonic()
        self._refused = {key: value for key, value in self._refused.items() if value[0] > now}
        self._refused[method, collection] = now + min(_MAX_PAUSE_SECONDS, seconds), message

    def refusal(self, method: str, collection: str) -> str | None:
        until, message = self._refused.get((method, collection), (0.0, None))
        return message if time.monotonic() < until else None
