"""Groups and role replicas as they are stored and observed: the record's entry, and the pods."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kthena.state.pods import PodView
from kthena.state.record import GroupRecord, ReplicaRecord, Teardown

ReplicaId = tuple[str, int]
"""A role and an ordinal, within a group."""


class ObservedReplica(NamedTuple):
    ordinal: int
    record: ReplicaRecord
    pods: Mapping[int, PodView]
    """By worker index. The entry pod's is 0."""


class ObservedGroup(NamedTuple):
    ordinal: int
    record: GroupRecord
    pods: Mapping[ReplicaId, Mapping[int, PodView]]

    @property
    def replicas(self) -> Iterator[ObservedReplica]:
        for ordinal, record in self.record.replicas:
            yield ObservedReplica(ordinal, record, self.pods.get((record.role, ordinal), {}))

    @property
    def needed_roles(self) -> set[str]:
        """Those without which it cannot serve. A role that is only being added is not among them."""
        staying = (record for _, record in self.record.replicas if record.teardown is not Teardown.REMOVE)
        return {record.role for record in staying if not record.newcomer}

    @property
    def in_traffic(self) -> bool:
        """By its labels: every role that it needs has a ready entry pod with the serving label."""
        entries = ((role, pods.get(0)) for (role, _), pods in self.pods.items())
        serving = {role for role, pod in entries if pod and pod.ready and pod.serving}
        return bool(serving) and self.needed_roles <= serving

    def with_replicas(self, changed: Mapping[ReplicaId, ReplicaRecord | None]) -> "ObservedGroup":
        """Adds or changes these replicas, and drops those given as `None`."""
        replicas = {(record.role, ordinal): record for ordinal, record in self.record.replicas} | dict(changed)
        kept = tuple((key[1], record) for key in sorted(replicas) if (record := replicas[key]))
        return self._replace(record=self.record._replace(replicas=kept))


def observe_group(
    ordinal: int, stored: GroupRecord | None, views: Iterable[PodView], numbers: Mapping[str, int]
) -> ObservedGroup:
    """Corrects the record's entry where the pods disagree with it. `numbers` orders the revisions."""
    pods: dict[ReplicaId, dict[int, PodView]] = {}
    for (_, role, index, worker), pod in sorted((pod.place, pod) for pod in views if pod.place):
        pods.setdefault((role, index), {})[worker] = pod
    recorded = {(record.role, index): record for index, record in stored.replicas} if stored else {}
    corrected: dict[ReplicaId, ReplicaRecord] = {}
    for key, members in pods.items():
        labels = [pod.revision for pod in members.values() if pod.revision]
        if key in recorded and recorded[key].revision in numbers:
            # A label that names no revision was edited, and is put back rather than believed.
            labels = [label for label in labels if label in numbers]
        if key in recorded and (in_place := recorded[key].in_place) and in_place[0] in labels:
            continue
        if key not in recorded or (labels and recorded[key].revision not in labels):
            corrected[key] = ReplicaRecord(key[0], labels[0] if labels else "")
    # Someone else made these pods while we were away, or the record was restored from an earlier time.
    if stored is None or corrected.keys() & recorded.keys():
        running = [(recorded | corrected)[key].revision for key in pods]
        newest = max(running, key=lambda label: numbers.get(label, 0))
        stored = (stored or GroupRecord(""))._replace(
            revision=newest, teardown=None, draining=False, drained_at=None, held_since=None
        )
    group = ObservedGroup(ordinal, stored, pods)
    return group.with_replicas(corrected) if corrected else group
