"""Sends a plan's writes, and notes each in the expectations and the outcomes."""

import asyncio
import logging
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from kthena.api.names import OWNER_UID, Label
from kthena.client.client import ApiError, Client
from kthena.controller.brake import Brake
from kthena.controller.expectations import Expectations
from kthena.k8s.kinds import POD, Kind
from kthena.k8s.objects import Object, controller_of
from kthena.plan.actions import Write
from kthena.render.companions import Key
from kthena.state.objects import view_object
from kthena.state.pods import Trouble
from kthena.state.snapshot import Outcomes

log = logging.getLogger(__name__)

# Half of the client's limit, so that one large ModelServing leaves room for the rest.
MAX_BATCH = 16
# While a small step of another ModelServing is under way, a large one drops to this. Otherwise it would keep the API
# server so busy that each of the small one's few writes waits behind all of its own.
YIELDING_BATCH = 4
_LARGE_STEP = 64
# Past this many failures in one step something general is wrong, and more tries only add load.
MAX_FAILURES = 16
_REASONS = {"create": "CreateRefused", "update": "UpdateRefused", "patch": "UpdateRefused", "delete": "DeleteRefused"}


@dataclass
class Traffic:
    """Shared by all executors."""

    small_steps: int = 0

    @contextmanager
    def step(self, size: int) -> Iterator[None]:
        self.small_steps += size < _LARGE_STEP
        try:
            yield
        finally:
            self.small_steps -= size < _LARGE_STEP

    def batch(self, size: int) -> int:
        return YIELDING_BATCH if self.small_steps and size >= _LARGE_STEP else MAX_BATCH


class Executor:
    """Serves one pass over one ModelServing."""

    def __init__(
        self,
        client: Client,
        expectations: Expectations,
        outcomes: Outcomes,
        serving: Object,
        traffic: Traffic,
        brake: Brake,
    ) -> None:
        self._client, self._expectations, self._outcomes, self._traffic = client, expectations, outcomes, traffic
        self._brake, self._metadata = brake, serving["metadata"]
        self._namespace: str = self._metadata["namespace"]
        self.failed: dict[Key, int] = {}
        """Each with the HTTP status of its refusal, or of the one that kept it from being sent. Otherwise 0."""
        self.troubles: list[Trouble] = []
        self.held = False
        """The brake has held a write, which counts as failed."""

    async def one_by_one(self, writes: Sequence[Write], *, may_hold: bool) -> bool:
        """Stops at the first failure, and with `may_hold` at the first write that the brake holds."""
        with self._traffic.step(len(writes)):
            for write in writes:
                if (may_hold and self._is_held(write)) or await self._send(write) is not None:
                    return False
        return True

    async def together(self, writes: Sequence[Write]) -> None:
        """Creates go out 1, 2, 4, ... at a time, so that a quota's refusal costs one request and not hundreds."""
        pending, closed, size = deque(writes), dict[Hashable, int](), len(writes)
        workers, failures = 0, list[int]()

        async def work() -> None:
            nonlocal workers
            while pending and workers <= self._traffic.batch(size):
                write = pending.popleft()
                if write.lane is not None and write.lane in closed:
                    self.failed[write.key] = closed[write.lane]
                elif unmet := [self.failed[each] for each in write.needs if each in self.failed]:
                    self.failed[write.key] = unmet[0]
                elif len(failures) >= MAX_FAILURES:
                    self.failed[write.key] = failures[-1]
                elif self._is_held(write):
                    continue
                # A taken name says nothing about the other writes.
                elif (error := await self._send(write)) is None or error.status == 409:
                    hire(1)
                else:
                    failures.append(error.status)
                    closed[write.lane] = error.status
                    if workers > 1:
                        break
            workers -= 1

        def hire(more: int) -> None:
            nonlocal workers
            for _ in range(min(more, len(pending), self._traffic.batch(size) - workers)):
                workers += 1
                tasks.create_task(work())

        try:
            with self._traffic.step(len(writes)):
                async with asyncio.TaskGroup() as tasks:
                    hire(1 if writes[0].verb == "create" else MAX_BATCH)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _is_held(self, write: Write) -> bool:
        if is_held := self._brake.holds(write):
            self.failed[write.key] = 0
            self.held = True
        return is_held

    async def _send(self, write: Write) -> ApiError | None:
        try:
            await self._request(write)
        except ApiError as error:
            if error.status == 409 and write.may_exist and await self._is_ours(write):
                return None
            self.failed[write.key] = error.status
            await self._explain(write, error)
            return error
        self._brake.note(write)
        log.debug("%s/%s: %s", self._namespace, self._metadata["name"], write)
        return None

    async def _request(self, write: Write) -> None:
        client, namespace = self._client, self._namespace
        if write.verb == "delete":
            assert write.uid is not None
            try:
                await client.delete(write.kind, namespace, write.name, write.uid, metadata_only=True)
            except ApiError as error:
                # Gone already, or the name is now another object's.
                if error.status not in (404, 409):
                    raise
            self._expectations.deleted(write.kind, write.name, write.uid)
            self._outcomes.written.pop(write.key, None)
            self._outcomes.immutable.pop(write.key, None)
            return
        assert write.body is not None
        if write.verb == "create":
            result = await client.create(write.kind, namespace, write.body, metadata_only=True)
        elif write.verb == "update":
            result = await client.update(write.kind, namespace, write.body, metadata_only=True)
        else:
            patch = write.body | {"metadata": write.body.get("metadata", {}) | {"uid": write.uid}}
            result = await client.patch(write.kind, namespace, write.name, patch, metadata_only=True)
        self._expectations.wrote(write.kind, result)
        if write.companion is not None:
            self._outcomes.written[write.key] = (write.companion.digest, result["metadata"]["resourceVersion"])

    async def _is_ours(self, write: Write) -> bool:
        found = await self._client.get(write.kind, self._namespace, write.name)
        return bool(found and (view := view_object(found)).owner_uid == self._metadata["uid"] and not view.terminating)

    async def _explain(self, write: Write, error: ApiError) -> None:
        is_stale = error.status == 409 or (error.status == 404 and write.verb != "create")
        if (error.outcome_unknown or is_stale) and not write.may_exist:
            self._expectations.in_doubt(write.kind, write.name)
        if write.companion and await self._needs_replacing(write, error):
            self._outcomes.immutable[write.key] = write.companion.digest
        elif not is_stale:
            reason = "ApiUnavailable" if error.outcome_unknown else _REASONS[write.verb]
            self.troubles.append(Trouble(reason, f"cannot {write}: {error}"))
        elif write.verb == "create":
            await self._name_taken(write)
        # One conflict is an ordinary race, such as with the kubelet.
        elif write.kind == POD and error.status == self._outcomes.failed_writes.get(write.key) == 409:
            self.troubles.append(Trouble(_REASONS[write.verb], f"cannot {write}: someone keeps changing the pod"))

    async def _needs_replacing(self, write: Write, error: ApiError) -> bool:
        """Whether the update is invalid although the object would be valid if new: it changes an immutable field."""
        if not (error.status == 422 and write.verb == "update" and write.companion and write.companion.replaceable):
            return False
        try:
            await self._client.create(write.kind, self._namespace, write.companion.body, dry_run=True)
        except ApiError as refusal:
            # The server checks the name last.
            return refusal.status == 409
        return False

    async def _name_taken(self, write: Write) -> None:
        try:
            holder = await self._client.get(write.kind, self._namespace, write.name)
            if holder is not None and not await self.reclaim(write.kind, holder):
                outcome = (
                    "it is being deleted"
                    if view_object(holder).terminating
                    else "it is left alone; delete or rename it"
                )
                message = f"{write.kind.kind} {write.name} exists and is not this ModelServing's: {outcome}"
                self.troubles.append(Trouble("NameTaken", message))
        except ApiError as error:
            self.troubles.append(Trouble("CreateRefused", f"cannot {write}: its name is taken ({error})"))

    async def reclaim(self, kind: Kind, found: Object) -> bool:
        """Whether the object is ours. If it has lost the label that our caches select on, that is put back.

        A retained companion that an earlier ModelServing of this name has left becomes ours.
        """
        view, name, uid = view_object(found), self._metadata["name"], self._metadata["uid"]
        is_left = view.retained_until is not None and not (controller_of(found) or view.terminating)
        if view.owner_uid != uid and not (is_left and view.serving_name == name):
            return False
        labels = {Label.NAME: name} | ({OWNER_UID: uid} if is_left else {})
        repair = Write("patch", kind, view.name, {"metadata": {"labels": labels}}, view.uid)
        if labels.items() <= (found["metadata"].get("labels") or {}).items():
            self._expectations.wrote(kind, found)
        elif not self._is_held(repair):
            await self._send(repair)
        return True
