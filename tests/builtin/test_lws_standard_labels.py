import hashlib

import pytest

from kthena.testing import check_contract
from tests.support.specs import plugin, role, serving

PREFIX = "leaderworkerset.sigs.k8s.io/"


def labels(*owner_kinds):
    manifest = serving(role(workers=1), replicas=2, plugins=[plugin("lws-standard-labels")])
    manifest["metadata"]["ownerReferences"] = [
        {"apiVersion": "example.com/v1", "kind": kind, "name": kind.lower(), "uid": kind} for kind in owner_kinds
    ]
    return [
        {key.removeprefix(PREFIX): value for key, value in pod["metadata"]["labels"].items() if key.startswith(PREFIX)}
        for pod in check_contract(manifest).pods
    ]


def test_pods_are_labelled_after_the_owning_leader_worker_set():
    assert labels("Other", "LeaderWorkerSet") == [
        {
            "name": "leaderworkerset",
            "group-index": group,
            "worker-index": worker,
            "group-key": hashlib.sha1(f"leaderworkerset-{group}".encode()).hexdigest(),
        }
        for group in "01"
        for worker in "01"
    ]


@pytest.mark.parametrize("owners", [(), ("Other",)])
def test_with_no_such_owner_it_does_nothing(owners):
    assert labels(*owners) == [{}] * 4
