"""Whatever one tenant writes, or its namespace answers, its neighbour's ModelServing is still looked after."""

import orjson
import pytest

from kthena import MODEL_SERVING
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from tests.support.admission import THROTTLE, Admission
from tests.support.site import POD_GROUP
from tests.support.specs import plugin, role, serving, template

ONLY_POD = "llm-0-server-0-0"


def nested(depth):
    return orjson.Fragment(b'{"a":' * depth + b'"}\\"]"' + b"}" * depth)


def create(site, manifest):
    site.api.create(manifest, site.namespace)


def test_an_object_that_is_nested_too_deep_is_named_and_breaks_no_watch_or_list(site, neighbour):
    neighbour.up(serving())
    site.up(serving())
    for depth in (150, 300, 1100):
        create(site, serving(name=f"deep-{depth}", plugins=[plugin("stamp", value=nested(depth))]))
    site.patch(POD_GROUP, "llm-0", {"spec": {"extra": nested(1100)}})
    revision = site.list(CONTROLLER_REVISION)[0]
    metadata = {key: revision["metadata"][key] for key in ("labels", "ownerReferences")} | {"name": "llm-deep"}
    body = revision | {"metadata": metadata, "revision": 0, "data": nested(300)}
    site.api.run(site.api.client.request("POST", CONTROLLER_REVISION.path(site.namespace), body))

    for restarts in (False, True):
        if restarts:
            site.start_controller()
        for depth in (150, 300, 1100):
            message = site.condition("SpecValid", False, "InvalidSpec", name=f"deep-{depth}")["message"]
            assert message == "spec.plugins[0].config.value.a.a.a: is nested deeper than the limit of 100"
        assert "PodGroup llm-0 is nested too deep" in site.condition("Reconciled", False)["message"]
        site.replace_pod(ONLY_POD)
        neighbour.replace_pod(ONLY_POD)

    assert site.count("update", POD_GROUP) == 0


def test_input_over_a_limit_is_refused_by_name_and_makes_nothing(site):
    big = template(env=[{"name": "TEXT", "value": "x" * 200_000}])
    stamps = [plugin("stamp", value=str(index)) for index in range(2000)]
    for name, entries in (("long", stamps), ("full", stamps[:64]), ("wordy", [plugin("stamp", value="x" * 300_000)])):
        data = {"plugins": orjson.dumps(entries).decode()}
        create(site, {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data})

    def preset(name):
        return {"name": "preset", "config": {"name": name}}

    cases = {
        "spec.plugins: has 400 entries; the limit is 64": serving(role(workers=511), plugins=stamps[:400]),
        "plugins: has 2,000 entries; the limit is 64": serving(plugins=[preset("long")]),
        "plugins: is longer than the limit of 256 KiB": serving(plugins=[preset("wordy")]),
        "spec.plugins: expands to 65 entries": serving(plugins=[preset("full"), plugin("mirror")]),
        "MiB of JSON; the limit is 16": serving(role(workers=4999, pod=big)),
        "MiB of JSON; the limit is 512": serving(role(pod=big), replicas=5000),
    }
    for index, manifest in enumerate(cases.values()):
        create(site, manifest | {"metadata": {"name": f"case{index}"}})

    for index, expected in enumerate(cases):
        assert expected in site.condition("SpecValid", False, name=f"case{index}")["message"]
    assert not site.list(POD)


def test_a_plan_that_does_not_end_holds_up_only_its_own_namespace(site, neighbour, tmp_path):
    neighbour.up(serving())
    (hang := tmp_path / "hang").touch()
    site.cleanup.callback(hang.unlink, missing_ok=True)
    for index in range(20):
        create(site, serving(name=f"slow{index}", plugins=[plugin("slow", folder=str(tmp_path))]))
    site.until((tmp_path / "entered").exists, "the plan to begin")

    neighbour.replace_pod(ONLY_POD)

    assert not site.list(POD)
    hang.unlink()
    site.available("slow19")


def test_a_change_during_a_long_plan_is_not_missed(site, tmp_path):
    source = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "source"}, "data": {"reason": "Old"}}
    site.apply(source)
    slow = plugin("slow", folder=str(tmp_path))
    site.up(serving(role(workers=1), plugins=[slow, plugin("mirror")]))
    site.cleanup.callback((hang := tmp_path / "hang").unlink, missing_ok=True)
    hang.touch()
    site.scale(2)
    site.until((tmp_path / "entered").exists, "the plan to begin")

    old = site.uids()
    site.delete(POD, ONLY_POD, gracePeriodSeconds=0)
    site.patch(CONFIG_MAP, "source", {"data": {"reason": "New"}})
    hang.unlink()

    site.condition("Mirrored", True, "New")
    site.until(lambda: len(now := site.uids()) == 4 and not now.items() & old.items(), "the role to be rebuilt")


@pytest.fixture
def admission(site, tmp_path):
    admission = Admission(site.api, site.namespace, tmp_path)
    site.cleanup.callback(admission.close)
    return admission


def test_a_429_from_one_namespaces_webhook_is_heeded_there_and_nowhere_else(site, neighbour, admission):
    neighbour.up(serving())
    admission.answer = THROTTLE
    site.apply(serving())
    assert "slow down" in site.condition("Reconciled", False, "CreateRefused")["message"]

    neighbour.replace_pod(ONLY_POD)

    site.scale(2)
    site.seen()
    assert admission.reviews == 1


def test_a_webhook_that_hangs_over_many_model_servings_takes_no_worker_from_a_neighbour(site, neighbour, admission):
    neighbour.up(serving())
    admission.answer = None
    for index in range(40):
        create(site, serving(name=f"llm{index}", schedulerName="default-scheduler"))
    site.until(lambda: admission.held >= 16, "every worker to wait for the webhook")

    neighbour.replace_pod(ONLY_POD)
    neighbour.up(serving(name="new"))

    assert admission.given_up == 0 and admission.held == 16
    # The neighbour is calm, so it gets upstream's events.
    neighbour.until(
        lambda: {"RoleCreating", "RoleDeleting", "RoleRunning"} <= {each["reason"] for each in neighbour.events()}
    )
    for index in range(40):
        site.delete(MODEL_SERVING, f"llm{index}")
