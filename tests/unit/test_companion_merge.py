"""The three-way merge of a companion into the object in the cluster."""

import pytest

from kthena import Kind, Label
from kthena.api import names
from kthena.api.parsing import parse
from kthena.k8s.objects import merge_patch
from kthena.plugins.checks import Declared
from kthena.render.companions import merged, own
from tests.support.specs import serving

SERVICE = Kind("v1", "Service", "services")
CUSTOM = Kind("example.com/v1", "Widget", "widgets")
OWNER = parse(merge_patch(serving(), {"metadata": {"uid": "u1"}}))[0]


def companion(spec, kind=SERVICE, **metadata):
    body = {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": {"name": "a", **metadata}, "spec": spec}
    return own(Declared(kind, body, "test", False), OWNER, {Label.NAME: "llm"})


def named(*names, **fields):
    return [{"name": name, **fields} for name in names]


PORT, SERVED_PORT = {"port": 80}, {"port": 80, "protocol": "TCP"}


@pytest.mark.parametrize(
    ("before", "live", "wanted", "result"),
    [
        pytest.param({"a": 1}, {"a": 1, "clusterIP": "x"}, {"a": 1}, None, id="defaults-stay"),
        pytest.param({"ports": [PORT]}, {"ports": [SERVED_PORT]}, {"ports": [PORT]}, None, id="defaults-in-lists-stay"),
        pytest.param({"a": "", "b": []}, {}, {"a": "", "b": []}, None, id="dropped-empties"),
        pytest.param({"a": False}, {}, {"a": False}, {"a": False}, id="false-returns"),
        pytest.param(
            {"limits": {"cpu": "0.5"}}, {"limits": {"cpu": "500m"}}, {"limits": {"cpu": "0.5"}}, None, id="quantity"
        ),
        pytest.param({"hard": {"cpu": 2}}, {"hard": {"cpu": "2"}}, {"hard": {"cpu": 2}}, None, id="quota"),
        pytest.param({"a": 1, "b": 2}, {"a": 9, "c": 3}, {"a": 1, "b": 2}, {"a": 1, "b": 2, "c": 3}, id="drift"),
        pytest.param({"a": {"b": 1}}, {"a": {"b": 1, "c": 2}}, {"a": {}}, {"a": {"c": 2}}, id="removed-key"),
        pytest.param(
            {"a": 1}, {"a": 1, "type": "ClusterIP", "clusterIP": "x"}, {"a": 1}, None, id="default-type-stays"
        ),
        pytest.param({"a": 1}, {"a": 1, "type": "NodePort"}, {"a": 1}, None, id="type-with-no-member-stays"),
        pytest.param({"git": 1}, {"git": 1, "type": "Git"}, {"git": 1}, None, id="type-of-our-member-stays"),
        pytest.param({"type": "Git"}, {"type": "Git", "git": 1}, {"type": "Git"}, None, id="member-of-our-type-stays"),
        pytest.param({"type": "A"}, {"type": "B", "b": 1}, {"type": "A"}, {"type": "A"}, id="other-member-goes"),
        pytest.param({"a": 1}, {"type": "B", "b": 1}, {"a": 1}, {"a": 1}, id="other-type-goes"),
        pytest.param(
            {"labels": {}}, {"labels": {"type": "gpu", "gpu": "a"}}, {"labels": {}}, None, id="labels-are-no-union"
        ),
        pytest.param({}, {}, {"emptyDir": {}}, {"emptyDir": {}}, id="new-empty"),
        pytest.param(
            {"selector": {"a": "1"}},
            {"selector": {"a": "1", "b": "2"}},
            {"selector": {"a": "1"}},
            {"selector": {"a": "1"}},
            id="selector-is-whole",
        ),
        pytest.param(
            {"ports": [SERVED_PORT]},
            {"ports": [SERVED_PORT]},
            {"ports": [PORT]},
            {"ports": [PORT]},
            id="removed-in-list",
        ),
        pytest.param(
            {"ports": [PORT]},
            {"ports": [SERVED_PORT]},
            {"ports": [{"port": 81}]},
            {"ports": [{"port": 81}]},
            id="no-inherited-default",
        ),
        pytest.param(
            {"containers": named("a")},
            {"containers": named("mesh", "a", tty=True)},
            {"containers": named("a")},
            None,
            id="injected-stays",
        ),
        pytest.param(
            {"volumes": named("a", "b")},
            {"volumes": named("a", "b", "mesh")},
            {"volumes": named("b")},
            {"volumes": named("b", "mesh")},
            id="our-item-goes",
        ),
        pytest.param(
            {"volumes": named("a")}, {"volumes": named("a", "mesh")}, {}, {"volumes": named("mesh")}, id="our-list-goes"
        ),
        pytest.param(
            {"containers": named("a", "b")},
            {"containers": named("b", "mesh")},
            {"containers": named("a", "b")},
            {"containers": named("a", "b", "mesh")},
            id="our-item-returns",
        ),
    ],
)
def test_merge(before, live, wanted, result):
    stored = companion(before).body | {"spec": live, "status": {"ready": True}}
    repaired = merged(companion(wanted), stored)

    assert repaired == stored if result is None else repaired["spec"] == result
    assert repaired["status"] == {"ready": True}
    assert merged(companion(wanted), repaired) == repaired


def test_metadata_is_shared_with_other_owners():
    theirs = {"labels": {"team": "x"}, "finalizers": ["a/b"], "resourceVersion": "7"}
    stored = merge_patch(companion({}, labels={"old": "1"}).body, {"metadata": theirs})
    stored["metadata"]["ownerReferences"].append({"uid": "other"})
    metadata = merged(companion({}, labels={"new": "1"}), stored)["metadata"]

    assert metadata["labels"] == {Label.NAME: "llm", "team": "x", "new": "1"}
    assert [owner["uid"] for owner in metadata["ownerReferences"]] == ["u1", "other"]
    assert (metadata["finalizers"], metadata["resourceVersion"]) == (["a/b"], "7")


@pytest.mark.parametrize(("kind", "spec"), [(CUSTOM, {"a": 1}), (SERVICE, {"a": 1, "b": 2})])
def test_an_object_of_upstreams_loses_stale_fields_only_where_the_server_keeps_no_state(kind, spec):
    stored = companion({"a": 0, "b": 2}, kind).body
    del stored["metadata"]["annotations"]
    assert merged(companion({"a": 1}, kind), stored)["spec"] == spec


def test_a_plugin_cannot_say_whose_an_object_is():
    forged = {"labels": {Label.NAME: "other", Label.GROUP_NAME: "llm-0"}, "ownerReferences": [{"uid": "other"}]}
    metadata = companion({}, **forged).body["metadata"]
    assert (metadata["labels"], metadata["ownerReferences"][0]["uid"]) == ({Label.NAME: "llm"}, "u1")

    metadata = companion({}, Kind("v1", "Node", "nodes", namespaced=False)).body["metadata"]
    assert metadata.keys() == {"name", "labels", "annotations"}
    assert (metadata["labels"][names.OWNER_UID], metadata["labels"][names.OWNER_NAMESPACE]) == ("u1", "default")


def test_a_secret_is_compared_as_the_server_stores_it():
    body = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "a"}, "stringData": {"token": "hi", "none": ""}}
    secret = own(Declared(Kind("v1", "Secret", "secrets"), body, "test", False), OWNER, {})
    stored = merge_patch(secret.body, {"stringData": None, "data": {"token": "aGk=", "none": ""}})

    assert merged(secret, stored) == stored
    assert merged(secret, merge_patch(stored, {"data": {"none": None}})) == stored
