"""Companions that someone switches to another variant are repaired, on a real API server."""

import pytest

from tests.support.plugins import DEPLOYMENT, STATEFUL_SET
from tests.support.site import SERVICE
from tests.support.specs import plugin, role, serving, template

EXTERNAL_NAME = {"spec": {"type": "ExternalName", "externalName": "elsewhere.example"}}
ORDINARY = {"selector": {"app": "a"}, "ports": [{"name": "http", "port": 80}]}


def declare(site, kind, spec, by="declare", name="a"):
    body = {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": {"name": name}, "spec": spec}
    site.up(serving(plugins=[plugin(by, objects=[body])]))


def edit_and_wait(site, kind, name, patch):
    """The spec before the edit, and after the controller's one update, which keeps the object."""
    before = site.until(lambda: site.get(kind, name), "the companion")
    edited = site.patch(kind, name, patch)
    assert edited["spec"] != before["spec"]

    site.until(lambda: site.get(kind, name)["spec"] != edited["spec"], "the repair")
    site.settled()

    after = site.get(kind, name)
    assert after["metadata"]["uid"] == before["metadata"]["uid"]
    site.condition("Reconciled", True)
    return before["spec"], after["spec"]


def without_addresses(spec):
    return {key: value for key, value in spec.items() if key not in ("clusterIP", "clusterIPs")}


def test_a_headless_service_comes_back_from_external_name(site):
    site.up(serving(role(workers=1)))

    before, after = edit_and_wait(site, SERVICE, "llm-0-server-0-0", EXTERNAL_NAME)

    assert after == before and after["clusterIP"] == "None"
    assert site.count("update", SERVICE) == 1


def test_a_headless_service_that_was_given_an_address_is_made_again(site):
    site.up(serving(role(workers=1)))
    pods, name = site.uids(), "llm-0-server-0-0"
    site.stop_controller()
    site.patch(SERVICE, name, EXTERNAL_NAME)
    site.patch(SERVICE, name, {"spec": {"type": "ClusterIP", "externalName": None, "ports": [{"port": 80}]}})
    assert site.get(SERVICE, name)["spec"]["clusterIP"] != "None"

    site.start_controller()

    site.until(lambda: (site.get(SERVICE, name) or {}).get("spec", {}).get("clusterIP") == "None", "a new Service")
    site.condition("Reconciled", True)
    assert site.uids() == pods


@pytest.mark.parametrize("spec", [ORDINARY, ORDINARY | {"type": "ClusterIP"}], ids=["default-type", "written-type"])
def test_an_ordinary_service_comes_back_from_external_name(site, spec):
    declare(site, SERVICE, spec)

    before, after = edit_and_wait(site, SERVICE, "a", EXTERNAL_NAME)

    assert without_addresses(after) == without_addresses(before) and after["clusterIP"] not in ("", "None")
    assert site.count("update", SERVICE) == 1


def test_a_service_keeps_its_address_when_its_type_is_put_back(site):
    declare(site, SERVICE, ORDINARY | {"type": "NodePort"})

    before, after = edit_and_wait(site, SERVICE, "a", {"spec": {"type": "ClusterIP"}})

    assert (after["type"], after["clusterIP"]) == ("NodePort", before["clusterIP"])


def test_a_deployment_gets_its_strategy_and_its_probe_handler_back(site):
    main = {"name": "main", "image": "app:v1", "readinessProbe": {"tcpSocket": {"port": 80}}}
    pod = {"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [main]}}
    selector = {"matchLabels": {"app": "a"}}
    declare(site, DEPLOYMENT, {"replicas": 0, "strategy": {"type": "Recreate"}, "selector": selector, "template": pod})
    edited = {"spec": {"containers": [main | {"readinessProbe": {"grpc": {"port": 80}}}]}}

    before, after = edit_and_wait(
        site, DEPLOYMENT, "a", {"spec": {"strategy": {"type": "RollingUpdate"}, "template": edited}}
    )

    assert after == before


def test_a_replaceable_companion_is_made_again_however_the_server_words_its_refusal(site):
    labels = {"app": "a"}
    spec = {
        "replicas": 0,
        "selector": {"matchLabels": labels},
        "template": template() | {"metadata": {"labels": labels}},
    }
    declare(site, STATEFUL_SET, spec | {"serviceName": "old"}, by="redeclare")
    site.until(lambda: site.get(STATEFUL_SET, "a"), "the companion")

    declare(site, STATEFUL_SET, spec | {"serviceName": "new"}, by="redeclare")

    site.until(lambda: (site.get(STATEFUL_SET, "a") or {}).get("spec", {}).get("serviceName") == "new", "a new one")


def test_a_replaceable_companion_is_kept_when_its_successor_would_be_invalid(site):
    declare(site, SERVICE, ORDINARY, by="redeclare", name="immutable")
    before = site.until(lambda: site.get(SERVICE, "immutable"), "the companion")

    declare(site, SERVICE, ORDINARY | {"ports": [{"name": "http", "port": 99999}]}, by="redeclare", name="immutable")

    site.condition("Reconciled", False, "UpdateRefused")
    site.settled()
    assert site.get(SERVICE, "immutable") == before
