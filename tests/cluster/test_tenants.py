"""Whatever one tenant writes, or its namespace answers, its neighbour's ModelServing is still looked after."""

import orjson
import pytest

from kthena import MODEL_SERVING
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.plan.actions import MAX_CREATES
from tests.support.admission import THROTTLE, Admission
from tests.support.site import POD_GROUP
from tests.support.specs import plugin, role, rolling, serving, template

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
    for name, data in (("llm-deep", nested(300)), ("llm-garbled", orjson.Fragment(rb'{"a":"\ud800"}'))):
        metadata = {key: revision["metadata"][key] for key in ("labels", "ownerReferences")} | {"name": name}
        body = revision | {"metadata": metadata, "revision": 0, "data": data}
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
        "MiB of JSON; the limit is 32": serving(role(workers=4999, pod=big)),
        "MiB of JSON; the limit is 512": serving(role(pod=big), replicas=5000),
    }
    for index, manifest in enumerate(cases.values()):
        create(site, manifest | {"metadata": {"name": f"case{index}"}})

    for index, expected in enumerate(cases):
        assert expected in site.condition("SpecValid", False, name=f"case{index}")["message"]
    assert not site.list(POD)


def test_an_old_revision_is_not_scaled_past_the_limit_either(site):
    def version(replicas, text):
        pod = template(env=[{"name": "TEXT", "value": text}])
        return serving(role(replicas=replicas, pod=pod), rolloutStrategy=rolling(partition=1))

    site.up(version(1, "x" * 200_000))
    before = site.uids()

    site.apply(version(1000, "short"))

    assert "group llm-0 come to 191 MiB" in site.condition("Reconciled", False, "GroupTooLarge")["message"]
    site.apply(version(1, "short"))
    site.condition("Reconciled", True)
    assert site.uids() == before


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


def test_a_read_that_changes_between_two_groups_of_one_plan_reaches_both(site, tmp_path):
    def set_source(value):
        site.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "source"}, "data": {"value": value}})

    def copies():
        return [site.get(CONFIG_MAP, f"llm-{group}-copy")["data"]["value"] for group in range(2)]

    set_source("first")
    site.up(serving(replicas=2, plugins=[plugin("copy", folder=str(tmp_path))]))
    site.cleanup.callback((hang := tmp_path / "hang").unlink, missing_ok=True)
    hang.touch()
    site.patch(CONFIG_MAP, "source", {"metadata": {"annotations": {"example.com/touched": "yes"}}})
    site.until((tmp_path / "entered").exists, "the second group's turn")

    set_source("second")
    site._pass_by()
    hang.unlink()

    site.until(lambda: copies() == ["second"] * 2, "both copies")


def test_a_scale_to_the_limit_in_mid_stage_is_planned_in_slices(site, neighbour):
    def version(image):
        staged = plugin("progressive-rollout", pauseSeconds=600)
        return serving(role(pod=template(image)), replicas=2, schedulerName="default-scheduler", plugins=[staged])

    neighbour.up(serving())
    site.up(version("app:v1"))
    site.apply(version("app:v2"))
    site.until(lambda: sorted(site.images().values()) == ["app:v1", "app:v2"], "the first stage")
    site.limit_pods(2)

    site.scale(50_000)

    site.seen()
    assert 2 < len(site.record().groups) < 2 * MAX_CREATES
    neighbour.replace_pod(ONLY_POD)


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
