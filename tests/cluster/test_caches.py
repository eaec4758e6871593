"""What the controller caches and for how long, and what it does while a kind cannot be listed."""

import gc
import time
import weakref

import pytest

from kthena import MODEL_SERVING, find_condition
from kthena.client import informer
from kthena.controller import caches, planning
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.sandbox.control_plane import CONTROLLER_USER
from tests.support.in_process import run_controller
from tests.support.site import POD_GROUP
from tests.support.specs import plugin, role, serving, template

pytestmark = pytest.mark.usefixtures("no_shared_controller")
ONLY_POD = "llm-0-server-0-0"


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(informer, "LIST_DEADLINE_SECONDS", 1)
    monkeypatch.setattr(informer, "MAX_RETRY_SECONDS", 0.2)


def config_map(name, **data):
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}


def failing_lists(resource, fault):
    return lambda seen: fault if seen.method == "GET" and seen.path.endswith(f"/{resource}") else None


@pytest.mark.parametrize("fault", [500, "hang", "lose-reply"])
def test_while_pod_groups_cannot_be_listed_pods_heal_and_those_that_use_them_say_so(site, proxy, fault):
    proxy.decide = failing_lists("podgroups", fault)
    run_controller(site, proxy.kubeconfig(), [site.namespace])

    site.up(serving(name="plain", schedulerName="default-scheduler"))
    site.up(serving(role("server"), role("other")))
    site.up(serving(name="single"))

    assert "cannot list podgroups" in site.condition("Reconciled", False, "KindUnavailable")["message"]
    site.condition("Reconciled", True, name="plain")
    for pod in (ONLY_POD, "single-0-server-0-0", "plain-0-server-0-0"):
        site.replace_pod(pod)
    assert site.names(POD_GROUP) == ["llm-0", "single-0"]


def test_a_list_that_begins_to_fail_holds_a_rollout_until_it_works_again(site, proxy):
    run_controller(site, proxy.kubeconfig(), [site.namespace])
    site.up(serving())
    before, proxy.decide = site.uids(), failing_lists("podgroups", 500)
    proxy.spoil_watches("podgroups", "cut")
    site.patch(POD_GROUP, "llm-0", {"metadata": {"annotations": {"example.com/touched": "yes"}}})
    site.condition("Reconciled", False, "KindUnavailable")

    site.apply(serving(role(pod=template("app:v2"))))

    assert "is not rolled out" in site.condition("Reconciled", False, "KindUnavailable")["message"]
    assert site.uids() == before
    proxy.decide = lambda seen: None
    site.condition("Reconciled", True)
    site.available()


def test_while_pods_cannot_be_listed_the_status_and_readyz_say_so(site, proxy):
    proxy.decide = failing_lists("pods", 500)
    manager = run_controller(site, proxy.kubeconfig(), [site.namespace])

    site.apply(serving())

    message = site.condition("Ready", "Unknown", "KindUnavailable")["message"]
    assert [message] == manager.unready() == [f"cannot list pods in namespace {site.namespace}: injected"]


def test_while_model_servings_cannot_be_listed_pods_heal_from_the_true_spec_and_not_the_cached_one(site, proxy):
    manager = run_controller(site, proxy.kubeconfig(), [site.namespace])
    site.up(serving())
    proxy.decide = failing_lists("modelservings", 500)
    proxy.spoil_watches("modelservings", "cut")
    site.scale(2)
    site.until(manager.unready, "the list to miss its deadline")

    # It calls for no status write, whose answer would bring the spec too.
    site.patch(POD, ONLY_POD, {"metadata": {"annotations": {"example.com/touched": "yes"}}})

    site.available()
    site.replace_pod(ONLY_POD)


def test_a_ready_hook_may_read_a_namespace_that_is_not_served_and_is_told_if_it_cannot(site, neighbour, proxy):
    neighbour.apply(config_map("source"))
    proxy.decide = lambda seen: 403 if "/namespaces/closed/" in seen.path else None
    run_controller(site, proxy.kubeconfig(), [site.namespace])

    site.apply(serving(name="refused", plugins=[plugin("peek", namespace="closed")]))
    for name in ("first", "second"):
        site.up(serving(name=name, plugins=[plugin("peek", namespace=neighbour.namespace)]))

    message = site.condition("Reconciled", False, "KindUnavailable", name="refused")["message"]
    assert "permission is missing to list and watch configmaps in namespace closed" in message
    assert [each["involvedObject"]["name"] for each in site.events() if each["type"] == "Warning"] == ["refused"]


def test_of_other_peoples_objects_only_those_in_use_are_cached_and_they_survive_a_410(site, proxy, monkeypatch):
    monkeypatch.setattr(caches, "UNUSED_SECONDS", 0.2)
    manager = run_controller(site, proxy.kubeconfig(), [])
    for each in (config_map("source", reason="First"), config_map("house", plugins="[{name: mirror}]")):
        site.apply(each)
    site.apply(config_map("unrelated"))

    def cached():
        stores = [store for watch, store in list(manager.caches.stores.items()) if watch.kind == CONFIG_MAP]
        return {view.name for store in stores for view in store.all() if not view.serving_name}

    site.up(serving(plugins=[{"name": "preset", "config": {"name": "house"}}]))
    site.patch(CONFIG_MAP, "unrelated", {"data": {"a": "b"}})
    site.patch(CONFIG_MAP, "source", {"data": {"reason": "Second"}})
    site.condition("Mirrored", True, "Second")
    assert cached() == {"source", "house"} and len(proxy.watches("configmaps")) == 2

    proxy.spoil_watches("configmaps", "gone")
    site.patch(CONFIG_MAP, "source", {"data": {"reason": "Third"}})
    site.condition("Mirrored", True, "Third")

    site.delete(MODEL_SERVING, "llm")
    site.until(lambda: not any(watch.kind == CONFIG_MAP and not watch.owned for watch in list(manager.caches.stores)))


def test_a_config_that_was_edited_away_is_freed_without_a_garbage_collection(site, monkeypatch):
    manager = run_controller(site, site.box.plane.kubeconfig(CONTROLLER_USER), [site.namespace])
    monkeypatch.setattr(planning, "_SMALL_CACHES_KEPT", 1)
    gc.disable()
    site.cleanup.callback(gc.enable)
    seen = []
    for edit in range(6):
        site.up(serving(plugins=[plugin("stamp", note=f"edit {edit}")]))
        builder = manager.reconciler.tracked[site.namespace, "llm"].cache.builder
        seen += [weakref.ref(each) for each in builder._own.values() if each.plugin.note == f"edit {edit}"]

    # The first is in the revision.
    assert len(seen) == 6 and [ref() is not None for ref in seen[1:]] == [False] * 4 + [True]
    site.up(serving(name="later"))
    site.until(lambda: not any(ref() for ref in seen[1:]), "the resting ModelServing's plan cache to go")
    site.replace_pod(ONLY_POD)


def test_a_controller_whose_clock_is_fast_goes_by_the_servers(site, monkeypatch):
    true_time = time.time
    monkeypatch.setattr(time, "time", lambda: true_time() + 900)
    run_controller(site, site.box.plane.kubeconfig(CONTROLLER_USER), [site.namespace])
    site.up(serving(role(pod=template(behaviour="stuck"))))

    site.delete(POD, ONLY_POD)

    site.condition("Available", False)
    assert find_condition(site.get(), "Reconciled")["status"] == "True"
    assert "deletionTimestamp" in site.get(POD, ONLY_POD)["metadata"]


@pytest.mark.parametrize(
    ("kind", "name", "reason"), [(POD_GROUP, "llm-1", "UpdateRefused"), (POD, "llm-1-server-0-0", "AdoptionRefused")]
)
def test_a_refused_adoption_is_reported_and_that_of_a_companion_stops_no_healing(site, proxy, kind, name, reason):
    run_controller(site, proxy.kubeconfig(), [site.namespace])
    site.up(serving(replicas=2))
    before = site.get(kind, name)["metadata"]
    proxy.decide = lambda seen: 403 if seen.method == "PATCH" and seen.path.endswith(f"/{name}") else None

    site.patch(kind, name, {"metadata": {"ownerReferences": None}})

    assert name in site.condition("Reconciled", False, reason)["message"]
    if kind != POD:
        site.replace_pod(ONLY_POD)
    proxy.decide = lambda seen: None
    site.condition("Reconciled", True)
    assert site.get(kind, name)["metadata"]["uid"] == before["uid"]
