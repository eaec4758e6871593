"""Records one ModelServing's events, and tells the plugins that listen of them and of its last pods."""

from collections.abc import Mapping

from kthena.client.events import Recorder
from kthena.controller.caches import Caches
from kthena.controller.hook_runner import HookRunner
from kthena.controller.readers import ServingKey
from kthena.k8s.kinds import POD
from kthena.k8s.objects import Object
from kthena.plan.listeners import Listeners
from kthena.plugins.results import Event
from kthena.state.roster import Listed

# Enough for a bring-up's burst. A listener that is further behind than this misses events.
_MAX_WAITING_EVENTS = 1000


class Notifier:
    def __init__(self, key: ServingKey, uid: str, recorder: Recorder, hooks: HookRunner) -> None:
        self._key, self._uid, self._recorder, self._hooks = key, uid, recorder, hooks
        self.listeners: Listeners | None = None
        self.roster: Mapping[str, Listed] = {}
        """Both are from the last plan."""

    def emit(self, serving: Object, event: Event, *, busy: bool = False) -> None:
        """While `busy`, a Normal event is not worth its request. Listeners still hear of it."""
        if not (busy and event.type == "Normal"):
            self._recorder.emit(serving, *event)
        self._tell(event)

    async def emit_now(self, serving: Object, event: Event) -> None:
        await self._recorder.emit_now(serving, *event)
        self._tell(event)

    def _tell(self, event: Event) -> None:
        if self.listeners:
            self._hooks.offer(self._key, self.listeners.event_calls(event), backlog=_MAX_WAITING_EVENTS)

    def follow_deletion(self, caches: Caches) -> bool:
        """Tells of the pods that have followed their deleted ModelServing, and says whether more are to come."""
        if self.listeners is None or not self.roster:
            return False
        pods, left = caches.store(caches.watch_for(POD, self._key[0], owned=True)), {}
        for uid, listed in self.roster.items():
            pod = pods.get(self._key[0], listed.name)
            if pod is None or pod.uid != uid:
                self._hooks.offer(self._key, self.listeners.removal_calls(uid, listed))
            # A pod that the deletion has orphaned keeps running, so it is not reported.
            elif pod.owner_uid == self._uid:
                left[uid] = listed
        self.roster = left
        return bool(left)
