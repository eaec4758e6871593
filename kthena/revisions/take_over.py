"""Makes a history of what upstream's controller left: revisions that hold only roles, and pods that have none."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from kthena.k8s.objects import Object
from kthena.revisions.history import Change, History
from kthena.revisions.stored import RevisionData, adoption_annotations

RoleHashes = Callable[[str], Mapping[str, str]]
"""For a revision's label, the role hashes that its pods carry."""
VOUCHING = ("observedGeneration", "updateRevision", "replicas", "updatedReplicas")
"""The fields of the status that `with_vouched_revisions` reads."""


def completed(history: History, live: RevisionData, role_hashes: RoleHashes, *, store: bool) -> History:
    """Gives upstream's revisions the chain and the scheduler of the live spec."""
    for revision in history.revisions.values():
        if revision.bare_roles is not None:
            data = replace(live, roles=revision.bare_roles)
            adopted = replace(revision, data=data, role_hashes=role_hashes(revision.label))
            patch = {"metadata": {"annotations": adoption_annotations(adopted)}}
            history = history.having(adopted, *[Change(revision, patch)] * store)
    return history


def with_vouched_revisions(
    history: History, live: RevisionData, status: Object, running: Collection[str], role_hashes: RoleHashes
) -> History:
    """Upstream's status has observed the live spec, so pods that it calls updated were made from that spec.

    If their ControllerRevision is missing, the spec is stored under their label.
    """
    update, finished = (
        status.get("updateRevision"),
        (status.get("updatedReplicas") or 0) == (status.get("replicas") or 0),
    )
    missing = [label for label in running if (finished or label == update) and label not in history.revisions]
    for label in sorted(missing, key=lambda label: (label == update, label)):
        history = history.adding(label, live, role_hashes(label))
    return history
