"""The API server's time, which is what deadlines and timestamps in a cluster are in."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from functools import lru_cache


class ServerClock:
    """Starts from this machine's time, and moves only as far as the `Date` of an answer proves it wrong."""

    def __init__(self) -> None:
        self._offset = time.time() - time.monotonic()

    def __call__(self) -> float:
        return time.monotonic() + self._offset

    def observe(self, date: str, asked_at: float) -> None:
        """`date` was written between `asked_at`, a monotonic time, and now, and is rounded down to a second."""
        with suppress(ValueError):
            stamp = _seconds(date)
            self._offset = min(max(self._offset, stamp - time.monotonic()), stamp + 1 - asked_at)


@lru_cache(maxsize=4)
def _seconds(date: str) -> float:
    return parsedate_to_datetime(date).timestamp()
