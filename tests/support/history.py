"""Watches a namespace's pods, so that a test can assert on everything that happened and not only on the end."""

from collections import Counter, defaultdict

from kthena import Label
from kthena.k8s.kinds import POD
from kthena.state.pods import view_pod
from kthena.testing import wait_for


class PodHistory:
    def __init__(self, api, namespace):
        self._api, self._namespace = api, namespace
        listed = api.run(api.client.request("GET", POD.path(namespace)))
        self._initial = listed["items"]
        self._events = []
        self._watching = api.spawn(self._watch(listed["metadata"]["resourceVersion"]))

    async def _watch(self, version):
        async for event in self._api.client.watch(POD, self._namespace, version, {}):
            if event["type"] != "BOOKMARK":
                self._events.append(event)

    def close(self):
        self._watching.cancel()

    def _replay(self):
        pods = {pod["metadata"]["uid"]: pod for pod in self._initial}
        yield list(pods.values())
        for event in list(self._events):
            pods[event["object"]["metadata"]["uid"]] = event["object"]
            if event["type"] == "DELETED":
                del pods[event["object"]["metadata"]["uid"]]
            yield list(pods.values())

    def states(self):
        """The pods after each change, up to now."""

        def versions(pods):
            return {pod["metadata"]["resourceVersion"] for pod in pods}

        def caught_up():
            now = versions(self._api.list(POD, self._namespace))
            states = list(self._replay())
            return states if versions(states[-1]) == now else None

        return wait_for(caught_up, "the pod watch to catch up")

    def created(self):
        """How often each name was created."""
        self.states()
        return Counter(event["object"]["metadata"]["name"] for event in self._events if event["type"] == "ADDED")

    def units(self, size, key=(Label.GROUP_NAME,), role=None):
        """For each state: how many units had all `size` pods ready, and how many had any pod."""
        counts = []
        for pods in self.states():
            units = defaultdict(list)
            for pod in pods:
                labels = pod["metadata"]["labels"]
                if role in (None, labels[Label.ROLE]):
                    units[tuple(labels[part] for part in key)].append(view_pod(pod).ready)
            counts.append((sum(sum(ready) >= size for ready in units.values()), len(units)))
        return counts

    def fewest_ready(self, size, **how):
        return min(ready for ready, _ in self.units(size, **how))

    def most_existing(self, **how):
        return max(existing for _, existing in self.units(1, **how))
