"""Leader election on a Lease.

Expiry is judged by this process's own clock, from when it last saw the Lease change, so clocks need not agree.
"""

import asyncio
import logging
import socket
import time
import uuid
from collections.abc import Callable
from contextlib import suppress

from kthena.client.client import ApiError, Client
from kthena.k8s.kinds import Kind
from kthena.k8s.objects import Object
from kthena.k8s.times import format_time

log = logging.getLogger(__name__)

LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
DEFAULT_LEASE_SECONDS = 15
# The rest of the lease is for writes that are already on their way to land before anyone else may lead.
_WRITABLE_SHARE = 2 / 3
_STANDBY_POLL_SECONDS = 0.5
_RELEASE_SECONDS = 2


class LeadershipLostError(Exception):
    """This process may no longer write."""


class Elector:
    """Give it a client of its own, so that renewals never queue behind other requests."""

    def __init__(self, client: Client, namespace: str, name: str, seconds: int = DEFAULT_LEASE_SECONDS) -> None:
        self._client, self._namespace, self._name, self._seconds = client, namespace, name, seconds
        self.identity = f"{socket.gethostname()}_{uuid.uuid4()}"
        self.trouble = ""
        """Why it could not take the Lease even if that were free."""
        self._writable_until = 0.0
        self._seen: tuple[Object, float] = ({}, 0.0)

    @property
    def leading(self) -> bool:
        return time.monotonic() < self._writable_until

    async def fence(self, method: str) -> None:
        """For `Client.before_request`. It also stops a process that wakes from a long pause and has yet to find out."""
        if method != "GET" and not self.leading:
            raise ApiError(403, f"this controller does not hold the Lease {self._name}")

    async def run(self, on_elected: Callable[[bool], None]) -> None:
        """Takes the Lease and holds it, until that fails or this is cancelled. It opens and closes its client."""
        async with self._client:
            try:
                on_elected(await self._acquire())
                await self._hold()
            finally:
                await self._release()

    async def _acquire(self) -> bool:
        """Returns once this process leads, and says whether another has led before."""
        said = ""
        while True:
            try:
                held, self.trouble = await self._try_to_hold(), ""
            except ApiError as error:
                held = False
                # 409 is a rival that was quicker.
                if error.status != 409:
                    self.trouble = f"cannot take the Lease {self._namespace}/{self._name}: {error}"
            if held:
                log.info("leading, with the Lease %s/%s", self._namespace, self._name)
                return bool(self._seen[0])
            if said != (said := self.trouble or f"standing by: {self._seen[0].get('holderIdentity')} leads"):
                log.log(logging.WARNING if self.trouble else logging.INFO, "%s", said)
            await asyncio.sleep(_STANDBY_POLL_SECONDS)

    async def _hold(self) -> None:
        """Renews until it cannot, and then raises `LeadershipLostError`."""
        cause, pause, patience = "the API server did not answer", self._seconds / 7.5, self._seconds / 5
        began = time.monotonic()
        with suppress(TimeoutError):
            while self.leading:
                began = time.monotonic()
                async with asyncio.timeout(self._writable_until - time.monotonic()):
                    await asyncio.sleep(pause)
                    try:
                        # One request that hangs must not use up every chance.
                        if not await asyncio.wait_for(self._try_to_hold(), patience):
                            cause = f"{self._seen[0].get('holderIdentity')} holds it"
                            break
                    except (ApiError, TimeoutError) as error:
                        cause = str(error) or cause
        # A round is cut off after its pause and its patience, so only a process that did not run can take longer.
        if (took := time.monotonic() - began) > pause + 2 * patience:
            cause = f"this process was paused or starved of CPU for about {took:.0f} s"
        self._writable_until = 0.0
        raise LeadershipLostError(f"lost the Lease {self._namespace}/{self._name}: {cause}")

    async def _release(self) -> None:
        """Lets a standby take over at once. If this fails, the Lease runs out by itself."""
        was_leading, self._writable_until = self.leading, 0.0
        with suppress(ApiError, TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                lease = await self._client.get(LEASE, self._namespace, self._name) if was_leading else None
                if lease is not None and lease["spec"].get("holderIdentity") == self.identity:
                    lease["spec"]["holderIdentity"] = ""
                    await self._client.update(LEASE, self._namespace, lease)

    async def _try_to_hold(self) -> bool:
        # Before the request: a rival starts counting no earlier than when it sees our write.
        started = time.monotonic()
        lease = await self._client.get(LEASE, self._namespace, self._name)
        # A deleted Lease may still have a holder, who is given the time to notice.
        spec = self._seen[0] if lease is None else lease.get("spec", {})
        if spec != self._seen[0]:
            self._seen = spec, time.monotonic()
        is_ours = spec.get("holderIdentity") == self.identity
        expired = started > self._seen[1] + spec.get("leaseDurationSeconds", self._seconds)
        if spec.get("holderIdentity") and not is_ours and not expired:
            return False
        now = format_time(self._client.clock(), "microseconds")
        claim = {"holderIdentity": self.identity, "leaseDurationSeconds": self._seconds, "renewTime": now}
        if not is_ours:
            claim |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        if lease is None:
            await self._client.create(LEASE, self._namespace, {"metadata": {"name": self._name}, "spec": spec | claim})
        else:
            await self._client.update(LEASE, self._namespace, lease | {"spec": spec | claim})
        self._writable_until = started + self._seconds * _WRITABLE_SHARE
        return True
