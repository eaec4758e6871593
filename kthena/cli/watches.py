"""Keeps up with ModelServings, their pods and their records, with one watch for each kind however many there are."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, NamedTuple

from kthena.api import names
from kthena.api.names import MODEL_SERVING, Label
from kthena.api.problems import UserError
from kthena.client.client import Client
from kthena.client.informer import Informer
from kthena.client.store import State, Store
from kthena.k8s.kinds import CONFIG_MAP, EVENT, POD, Kind
from kthena.k8s.objects import Object
from kthena.state.objects import ObjectView, view_object
from kthena.state.pods import PodView, view_pod

# The watches are not in step, so they get this long to catch up with each other.
_SETTLE_SECONDS = 0.05


class Seen(NamedTuple):
    servings: Store[ObjectView]
    pods: Store[PodView]
    records: Store[ObjectView]
    events: Store[ObjectView]

    def record_of(self, serving: ObjectView) -> Object | None:
        found = self.records.get(serving.namespace, names.record_name(serving.name))
        return found.body if found else None

    def events_of(self, pod: PodView) -> list[Object]:
        return [] if pod.ready else [each.body for each in self.events.indexed(pod.uid).values()]


async def watched(client: Client, namespace: str | None, name: str | None, *, events: bool) -> AsyncGenerator[Seen]:
    """Once all is listed, then after each change, and at least once a second."""
    by_pod = Store(view_object, lambda event: event.body["involvedObject"].get("uid"))
    seen = Seen(Store(view_object), Store(view_pod), Store(view_object), by_pod)
    changed, tasks = asyncio.Event(), dict[Store[Any], asyncio.Task[None]]()

    def start(store: Store[Any], kind: Kind, **params: str) -> None:
        store.on_state, store.on_change = changed.set, lambda old, new: changed.set()
        tasks[store] = asyncio.create_task(Informer(client, store, kind, namespace, params).run())

    if name is None:
        # An informer keeps trying a server that cannot be reached, where a command must say so.
        await client.version(MODEL_SERVING, namespace)
        start(seen.servings, MODEL_SERVING)
        start(seen.pods, POD, labelSelector=Label.NAME)
        start(seen.records, CONFIG_MAP, labelSelector=Label.NAME)
    else:
        start(seen.servings, MODEL_SERVING, fieldSelector=f"metadata.name={name}")
        start(seen.pods, POD, labelSelector=f"{Label.NAME}={name[:63]}")
        start(seen.records, CONFIG_MAP, fieldSelector=f"metadata.name={names.record_name(name)}")
    try:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), 1)
            await asyncio.sleep(_SETTLE_SECONDS)
            changed.clear()
            # Not the events: the rest is worth showing to someone who may not read them.
            for store in (seen.servings, seen.pods, seen.records):
                if store.state is State.FAILING:
                    raise UserError(store.error)
            # A namespace can have very many, and they matter only for a pod that is not ready.
            if events and seen.events not in tasks and not all(pod.ready for pod in seen.pods.all()):
                start(seen.events, EVENT, fieldSelector="involvedObject.kind=Pod")
            if all(store.state is not State.STARTING for store in tasks):
                yield seen
    finally:
        for task in tasks.values():
            task.cancel()
