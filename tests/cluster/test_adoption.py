"""Other people's edits to our labels and owner references: they are repaired, and no pod restarts."""

import pytest

from kthena import MODEL_SERVING, Label
from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.k8s.objects import controller_uid
from tests.support.site import POD_GROUP, SERVICE
from tests.support.specs import plugin, role, rolling, serving, template

KINDS = (CONTROLLER_REVISION, CONFIG_MAP, POD_GROUP, SERVICE, POD)
ENTRY, WORKER = "llm-0-server-0-0", "llm-0-server-0-1"
SETTINGS = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "settings"}, "data": {"a": "b"}}


def version(image):
    plugins = [plugin("declare", objects=[SETTINGS])]
    return serving(
        role(workers=1, pod=template(image)), replicas=2, rolloutStrategy=rolling(partition=1), plugins=plugins
    )


def half_rolled(site):
    """One group on each of two revisions, so that a forgotten revision would show."""
    site.apply(version("app:v1"))
    site.condition("Available", True)
    site.apply(version("app:v2"))
    site.until(lambda: list(site.images().values()) == ["app:v1"] * 2 + ["app:v2"] * 2, "the rollout")
    site.condition("Available", True)


def children(site):
    return {(kind, each["metadata"]["name"]): each for kind in KINDS for each in site.list(kind, {Label.NAME: "llm"})}


def metadata_of(objects, field):
    return {key: each["metadata"].get(field) for key, each in objects.items()}


def adopts_and_heals(site, before):
    owner = site.get()["metadata"]["uid"]
    site.until(lambda: {controller_uid(each) for each in children(site).values()} == {owner}, "the adoption")
    site.condition("Ready", True)
    site.settled()
    assert metadata_of(children(site), "uid") == metadata_of(before, "uid")
    site.replace_pod(ENTRY)
    assert site.images()[ENTRY] == "app:v1"


def test_after_an_orphaning_deletion_and_a_new_apply_everything_is_adopted(site):
    half_rolled(site)
    before = children(site)
    site.delete(MODEL_SERVING, "llm", propagationPolicy="Orphan")
    site.until(lambda: site.get() is None, "the ModelServing to go")

    site.apply(version("app:v2"))

    adopts_and_heals(site, before)


@pytest.mark.parametrize("with_pods", [True, False])
def test_a_backup_is_restored_with_new_uids_and_no_owners(site, neighbour, with_pods):
    half_rolled(neighbour)
    for (kind, name), each in children(neighbour).items():
        kept = {key: each["metadata"].get(key, {}) for key in ("labels", "annotations")}
        body = {key: value for key, value in each.items() if key != "status"} | {"metadata": kept | {"name": name}}
        if with_pods or kind != POD:
            site.api.create(body, site.namespace)
    # Replicas that have lost their pods are rebuilt, and get new Services.
    restored = {key: each for key, each in children(site).items() if with_pods or key[0] != SERVICE}

    site.apply(version("app:v2"))

    site.condition("Available", True)
    assert list(site.images().values()) == ["app:v1"] * 2 + ["app:v2"] * 2
    adopts_and_heals(site, children(site) | restored)


def test_what_is_terminating_or_has_another_controller_or_another_name_is_never_taken(site):
    other = site.apply(SETTINGS)["metadata"]
    owner = {"apiVersion": "v1", "kind": "ConfigMap", "name": other["name"], "uid": other["uid"], "controller": True}

    def pod(group, name=None, **metadata):
        labels = names.pod_labels("llm", group, "server", 0, 0)
        name = name or names.pod_name("llm", group, "server", 0, 0)
        return {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": labels, **metadata},
        } | template()

    site.apply(pod(0, ownerReferences=[owner]))
    site.apply(pod(1, finalizers=["example.com/keep"]))
    site.cleanup.callback(site.patch, POD, "llm-1-server-0-0", {"metadata": {"finalizers": None}})
    site.delete(POD, "llm-1-server-0-0")
    site.apply(pod(2, "llm-debug"))
    site.apply(SETTINGS | {"metadata": {"name": "llm-notes", "labels": {Label.NAME: "llm"}}})
    before = children(site)

    site.apply(serving(replicas=3, plugins=[plugin("declare")]))

    assert "llm-0-server-0-0" in site.condition("Reconciled", False, "NameTaken")["message"]
    site.bound("llm-2-server-0-0")
    site.settled()
    assert metadata_of(before, "ownerReferences") == {
        key: value for key, value in metadata_of(children(site), "ownerReferences").items() if key in before
    }


@pytest.mark.parametrize("value", ["other", None])
def test_labels_that_are_changed_or_removed_are_put_back(site, value):
    site.up(serving(role(workers=1)))
    before = children(site)

    for kind, name in before:
        site.patch(kind, name, {"metadata": {"labels": {Label.NAME: value}}})
    site.until(lambda: children(site).keys() == before.keys(), "the name labels")
    unit = dict.fromkeys((Label.ROLE_ID, Label.ROLE, Label.GROUP_NAME, Label.ENTRY), value)
    site.patch(POD, ENTRY, {"metadata": {"labels": unit}})
    site.patch(POD, WORKER, {"metadata": {"labels": {Label.ENTRY: "true", Label.REVISION: value}}})
    site.patch(POD_GROUP, "llm-0", {"metadata": {"labels": {Label.GROUP_NAME: value}}})

    site.until(lambda: metadata_of(children(site), "labels") == metadata_of(before, "labels"), "the other labels")
    assert metadata_of(children(site), "uid") == metadata_of(before, "uid")
    site.scale(2)
    site.available()


def test_an_old_revision_gets_its_name_label_back_and_so_does_a_pod_while_paused(site):
    half_rolled(site)
    before = children(site)
    site.annotate(names.PAUSE, "true")
    site.seen()

    for kind, name in [(CONTROLLER_REVISION, f"llm-{site.status()['currentRevision']}"), (POD, ENTRY)]:
        site.patch(kind, name, {"metadata": {"labels": {Label.NAME: None}}})

    site.until(lambda: metadata_of(children(site), "uid") == metadata_of(before, "uid"), "the name labels")


def test_the_revision_label_of_a_lone_pod_is_put_back_and_not_believed(site):
    site.up(serving())
    before = children(site)

    site.patch(POD, ENTRY, {"metadata": {"labels": {Label.REVISION: "other"}}})

    site.until(lambda: metadata_of(children(site), "labels") == metadata_of(before, "labels"), "the label")
    assert metadata_of(children(site), "uid") == metadata_of(before, "uid")


def test_an_orphan_that_has_lost_a_label_is_adopted_and_one_that_is_no_longer_wanted_is_pruned(site):
    extra = SETTINGS | {"metadata": {"name": "llm-extra"}}
    site.up(serving(role(workers=1), plugins=[plugin("declare", objects=[extra])]))
    before = site.uids()
    site.delete(MODEL_SERVING, "llm", propagationPolicy="Orphan")
    site.until(lambda: site.get() is None, "the ModelServing to go")
    site.patch(POD, WORKER, {"metadata": {"labels": {Label.ROLE_ID: None}}})

    site.up(serving(role(workers=1)))

    site.until(lambda: site.get(CONFIG_MAP, "llm-extra") is None, "the companion to be pruned")
    assert site.uids() == before
