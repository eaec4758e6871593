"""A limit on work at once, which tenants share fairly."""

import asyncio
from collections import Counter, deque
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

# Work that has taken this long is waiting for something, such as its namespace's admission webhook.
SLOW_SECONDS = 1.0


class Shares:
    """A semaphore at which tenants take turns, and which no tenant can fill for long.

    A slot that is held for `SLOW_SECONDS` stops counting against other tenants. It still counts against its own: while
    `limit` slots are held in all, a tenant that has a slow one gets no more.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._prompt: dict[object, tuple[Hashable, float]] = {}
        """The slots that are not slow yet, oldest first, each with its tenant and the time when it will be."""
        self._slow = Counter[Hashable]()
        self._held = 0
        self._waiting: dict[Hashable, deque[asyncio.Future[None]]] = {}
        """In the order of their turns."""
        self._timer: asyncio.TimerHandle | None = None

    def is_crowded(self, tenant: Hashable) -> bool:
        """Whether more of this tenant's work is waiting, or that of many others who are not just stuck."""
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
                self._release(tenant, ticket)

    def _release(self, tenant: Hashable, ticket: object) -> None:
        self._held -= 1
        if self._prompt.pop(ticket, None) is None:
            self._slow -= Counter([tenant])
        self._hand_out()

    def _hand_out(self) -> None:
        loop = asyncio.get_running_loop()
        while self._waiting and len(self._prompt) < self._limit:
            may_go = (each for each in self._waiting if self._held < self._limit or each not in self._slow)
            if (tenant := next(may_go, self)) is self:
                break
            tickets = self._waiting.pop(tenant)
            if not (ticket := tickets.popleft()).cancelled():
                self._held += 1
                self._prompt[ticket] = tenant, loop.time() + SLOW_SECONDS
                ticket.set_result(None)
            if tickets:
                self._waiting[tenant] = tickets
        if self._waiting and self._prompt and self._timer is None:
            _, due = next(iter(self._prompt.values()))
            self._timer = loop.call_at(due, self._mark_slow, due)

    def _mark_slow(self, until: float) -> None:
        self._timer = None
        for ticket, (tenant, due) in list(self._prompt.items()):
            if due <= max(until, asyncio.get_running_loop().time()):
                del self._prompt[ticket]
                self._slow[tenant] += 1
        self._hand_out()
