"""A picker serves through an edit, and an upgrade leaves it alone. The test plays the Deployment controller."""

import json
from pathlib import Path

import pytest

from kthena import MODEL_SERVING, container, find_condition
from kthena.testing import render
from plugins_builtin.endpoint_picker.istio import DESTINATION_RULE
from plugins_builtin.endpoint_picker.workload import LEASE
from tests.builtin.serving_bench import DEPLOYMENT, PICKER, Bench, hold, picker, route, verdict
from tests.released.states import restore
from tests.support.site import SERVICE
from tests.support.specs import role, serving, template

STAND_IN = "llm-epp-stand-in"
ELECTION = "--ha-enable-leader-election"
RELEASED = Path(__file__).parents[1] / "released" / "bdf3887" / "with-a-picker.json"


def main(**fields):
    return {"spec": {"containers": [{"name": "main", **fields}]}}


def spec_of(*roles, **config):
    return render(serving(*roles, plugins=[picker(**config)])).get("Deployment", PICKER)["spec"]


def stopping(spec):
    pod = spec["template"]
    return pod["spec"]["terminationGracePeriodSeconds"], container(pod).get("lifecycle", {}).get("preStop")


def sleep(seconds):
    return {"sleep": {"seconds": seconds}}


def lasting(seconds):
    return template(pod={"terminationGracePeriodSeconds": seconds})


def report(site, name, *, pods=1, updated=None):
    generation = site.get(DEPLOYMENT, name)["metadata"]["generation"]
    counts = {"replicas": pods, "updatedReplicas": updated or pods, "readyReplicas": 1, "availableReplicas": 1}
    site.patch(DEPLOYMENT, name, {"status": {"observedGeneration": generation, **counts}}, "status")


@pytest.mark.parametrize("config", [{}, {"replicas": 2, "template": main(args=[f"{ELECTION}=false"])}])
def test_with_no_leader_the_old_pod_stays_until_the_new_one_is_ready(config):
    spec = spec_of(**config)

    assert spec["strategy"] == {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": "100%", "maxUnavailable": 0}}
    assert "initialDelaySeconds" not in container(spec["template"])["readinessProbe"]
    assert stopping(spec) == (330, sleep(300))


@pytest.mark.parametrize(
    ("roles", "config", "expected"),
    [
        ([role(pod=lasting(900))], {}, (930, sleep(900))),
        ([role(workers=1) | {"workerTemplate": lasting(600)}], {}, (630, sleep(600))),
        ([role(pod=lasting(900))], {"replicas": 2}, (930, None)),
        ([], {"template": {"spec": {"terminationGracePeriodSeconds": 20}}}, (20, sleep(10))),
        ([], {"template": {"spec": {"terminationGracePeriodSeconds": 0}}}, (0, None)),
        ([], {"template": main(lifecycle={"preStop": {"exec": {}}})}, (330, {"exec": {}})),
    ],
)
def test_the_picker_outlasts_the_engines_unless_its_template_says_otherwise(roles, config, expected):
    assert stopping(spec_of(*roles, **config)) == expected


def test_a_revisions_picker_outlasts_that_revisions_engines():
    bench = Bench().up(serving(role(pod=lasting(900)), replicas=2, plugins=[picker(), hold(2)]))
    old = bench.revision

    bench.up(serving(replicas=2, plugins=[picker(), hold(1, 1)]))

    assert stopping(bench.get(DEPLOYMENT, f"llm-{old}-kthena-router-scheduler")["spec"]) == (930, sleep(900))


def test_a_stand_in_serves_while_the_leader_is_replaced(site):
    def edit(image):
        site.apply(serving(plugins=[picker(replicas=2, template=main(image=image))]))
        site.settled()

    def images():
        return {
            each["metadata"]["name"]: container(each["spec"]["template"])["image"] for each in site.list(DEPLOYMENT)
        }

    edit("epp:1")
    report(site, PICKER, pods=2)
    site.condition("SchedulerWorkloadReady", True)
    before = site.get(DEPLOYMENT, PICKER)["spec"]

    edit("epp:typo")
    site.until(lambda: images() == {PICKER: "epp:1", STAND_IN: "epp:typo"}, "the stand-in")
    edit("epp:1")
    report(site, PICKER, pods=2)
    site.until(lambda: images() == {PICKER: "epp:1"}, "the stand-in to go")
    assert site.get(DEPLOYMENT, PICKER)["spec"] == before

    edit("epp:2")
    site.until(lambda: images() == {PICKER: "epp:1", STAND_IN: "epp:2"}, "the stand-in")
    assert site.get(DEPLOYMENT, PICKER)["spec"] == before
    pod = site.get(DEPLOYMENT, STAND_IN)["spec"]["template"]
    assert container(pod)["args"][-1] == f"{ELECTION}=false"
    assert site.get(SERVICE, "llm-epp-service")["spec"]["selector"].items() <= pod["metadata"]["labels"].items()

    report(site, STAND_IN)
    site.until(lambda: images() == {PICKER: "epp:2", STAND_IN: "epp:2"}, "the edit")
    assert site.get(DEPLOYMENT, PICKER)["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == "100%"
    # The available pod is still the old leader.
    report(site, PICKER, pods=3, updated=2)
    site.settled()
    assert STAND_IN in images()
    report(site, PICKER, pods=2)
    site.until(lambda: images() == {PICKER: "epp:2"}, "the stand-in to go")


def test_more_standbys_need_no_stand_in_and_the_last_leader_keeps_its_lease_until_it_is_replaced():
    bench = Bench().up(serving(plugins=[picker(replicas=2)]))
    bench.start_picker()
    bench.up(serving(plugins=[picker(replicas=3)]))
    assert (bench.names(DEPLOYMENT), bench.get(DEPLOYMENT, PICKER)["spec"]["replicas"]) == ([PICKER], 3)

    bench.patch(DEPLOYMENT, PICKER, status={"replicas": 2, "updatedReplicas": 1})
    bench.up(serving(plugins=[picker(replicas=1)]))
    assert (len(bench.names(LEASE)), verdict(bench, "Ready")[0]) == (1, "True")

    bench.patch(DEPLOYMENT, PICKER, status={"replicas": 1})
    assert bench.names(LEASE) == []


def test_after_an_upgrade_istio_is_led_to_the_picker_only_once_the_old_sidecars_are_gone(site):
    site.stop_controller(kill=True)
    restore(site, json.loads(RELEASED.read_text()), 0)
    site.start_controller()

    def has_rolled():
        specs = [each["spec"] for each in site.list(DEPLOYMENT)]
        return all(each["strategy"]["type"] == "RollingUpdate" and "--v=3" in str(each) for each in specs)

    site.condition("SidecarCanSplit", "Unknown", "OldSidecar")
    spec = site.get()["spec"]
    (entry,) = (each for each in spec["plugins"] if each["name"] == "endpoint-picker")
    entry["config"] = {"template": main(args=["--v=3"])}
    site.patch(MODEL_SERVING, "llm", {"spec": spec})
    site.until(has_rolled, "the edit")
    site.settled()
    site.condition("SidecarCanSplit", "Unknown", "OldSidecar")
    assert site.list(DESTINATION_RULE) == []

    spec["plugins"] = [entry, route(drainSeconds=0)]
    container(spec["template"]["roles"][1]["entryTemplate"])["image"] = "app:v9"
    site.patch(MODEL_SERVING, "llm", {"spec": spec})
    site.until(lambda: site.names(DESTINATION_RULE) and not find_condition(site.get(), "SidecarCanSplit"), timeout=90)
