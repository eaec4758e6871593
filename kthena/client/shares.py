"""A limit on work at once, which tenants share fairly."""

import asyncio
from collections import Counter, defaultdict, deque
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

# Work that has taken this long is waiting for something, such as its namespace's admission webhook.
SLOW_SECONDS = 1.0
# In multiples of the limit. From the first, a tenant gets one slot at a time; at the second, nobody gets any.
_SCARCE, _FULL = 4, 16


class _Line:
    """One tenant's waiting tickets. They go in rounds, in each of which a member has one turn at most."""

    __slots__ = ("_next_round", "_served", "_this_round")

    def __init__(self) -> None:
        self._this_round = deque[tuple[Hashable, asyncio.Future[None]]]()
        self._next_round = deque[tuple[Hashable, asyncio.Future[None]]]()
        self._served = set[Hashable]()

    def __bool__(self) -> bool:
        return bool(self._this_round or self._next_round)

    def join(self, member: Hashable, ticket: asyncio.Future[None]) -> None:
        (self._next_round if member in self._served else self._this_round).append((member, ticket))

    def take(self) -> asyncio.Future[None]:
        if not self._this_round:
            self._this_round, self._next_round, self._served = self._next_round, self._this_round, set()
        member, ticket = self._this_round.popleft()
        if member is not None:
            self._served.add(member)
        return ticket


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
        self._waiting: defaultdict[Hashable, _Line] = defaultdict(_Line)
        """In the order of their turns."""
        self._timer: asyncio.TimerHandle | None = None

    def is_crowded(self, tenant: Hashable) -> bool:
        """Whether more of this tenant's work is waiting, or that of many tenants. Those that hang are no crowd."""
        return tenant in self._waiting or len(self._waiting) - len(self._slow) >= self._limit

    @asynccontextmanager
    async def slot(self, tenant: Hashable, member: Hashable = None) -> AsyncIterator[None]:
        """Within a tenant, a `member` that has just had a turn lets those go first that have not."""
        ticket = asyncio.get_running_loop().create_future()
        if self._waiting or self._held.total() >= self._limit:
            self._waiting[tenant].join(member, ticket)
            self._hand_out()
        else:
            self._grant(tenant, ticket)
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
        while self._waiting and len(self._recent) < self._limit and self._grant_next():
            pass
        if self._waiting and self._recent and self._timer is None:
            _, due = next(iter(self._recent.values()))
            self._timer = asyncio.get_running_loop().call_at(due, self._mark_slow, due)

    def _grant_next(self) -> bool:
        """Says whether anyone had a turn."""
        load = self._held.total() / self._limit
        most = self._limit if load < _SCARCE else 1 if load < _FULL else 0
        for tenant in self._waiting:
            if self._held[tenant] < most:
                break
        else:
            return False
        line = self._waiting.pop(tenant)
        if not (ticket := line.take()).cancelled():
            self._grant(tenant, ticket)
        if line:
            self._waiting[tenant] = line
        return True

    def _grant(self, tenant: Hashable, ticket: asyncio.Future[None]) -> None:
        self._held[tenant] += 1
        self._recent[ticket] = tenant, ticket.get_loop().time() + SLOW_SECONDS
        ticket.set_result(None)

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
