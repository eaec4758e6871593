"""A limit on work at once, which tenants share fairly."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

# Work that has taken this long is waiting for something, such as its namespace's admission webhook.
SLOW_SECONDS = 1.0
# In multiples of the limit. From the first, a tenant gets one slot at a time; at the second, nobody gets any.
_SCARCE, _FULL = 4, 16


class Shares:
    """A semaphore at which tenants take turns, and which no tenant can fill for long.

    A slot that is held for `SLOW_SECONDS` stops counting against other tenants, though not against its own. So more
    than `limit` may be held in all, up to a ceiling that protects a server which is slow for everyone.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._recent: dict[object, tuple[Hashable, float]] = {}
        """The slots that are not slow yet, oldest first, each with its tenant and the time when it will be."""
        self._held, self._slow = Counter[Hashable](), Counter[Hashable]()
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}
        """In the order of their turns."""
        self._timer: asyncio.TimerHandle | None = None

    def is_crowded(self, tenant: Hashable) -> bool:
        """Whether more of this tenant's work is waiting, or that of many tenants. Those that hang are no crowd."""
        return tenant in self._waiting or len(self._waiting) - len(self._slow) >= self._limit

    @asynccontextmanager
    async def slot(self, tenant: Hashable) -> AsyncIterator[None]:
        ticket = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, deque()).append(ticket)
        self._hand_out()
        try:
            await ticket
            yield
        finally:
            # A ticket that was cancelled while it waited holds nothing, and is dropped at its turn.
            if not ticket.cancelled():
                _decrement(self._held, tenant)
                if self._recent.pop(ticket, None) is None:
                    _decrement(self._slow, tenant)
                self._hand_out()

    def _hand_out(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting and len(self._recent) < self._limit and self._grant_one(loop.time()):
            pass
        if self._waiting and self._recent and self._timer is None:
            _, due = next(iter(self._recent.values()))
            self._timer = loop.call_at(due, self._mark_slow, due)

    def _grant_one(self, now: float) -> bool:
        """Says whether anyone had a turn."""
        load = self._held.total() / self._limit
        most = self._limit if load < _SCARCE else 1 if load < _FULL else 0
        for tenant in self._waiting:
            if self._held[tenant] < most:
                break
        else:
            return False
        tickets = self._waiting.pop(tenant)
        if not (ticket := tickets.popleft()).cancelled():
            self._held[tenant] += 1
            self._recent[ticket] = tenant, now + SLOW_SECONDS
            ticket.set_result(None)
        if tickets:
            self._waiting[tenant] = tickets
        return True

    def _mark_slow(self, until: float) -> None:
        self._timer = None
        for ticket, (tenant, due) in list(self._recent.items()):
            if due <= max(until, asyncio.get_running_loop().time()):
                del self._recent[ticket]
                self._slow[tenant] += 1
        self._hand_out()


def _decrement(counts: Counter[Hashable], tenant: Hashable) -> None:
    counts[tenant] -= 1
    if not counts[tenant]:
        del counts[tenant]
