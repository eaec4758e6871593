"""The pure part of `kthena diff --live`, from states that are slow or racy to reach on a real server."""

import json

import pytest

from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.k8s.objects import merge_patch
from kthena.k8s.times import format_time
from kthena.manifests.apply import LAST_APPLIED, applied
from kthena.offline.live import Running, WithFiles, live_impact
from kthena.offline.render import simulate
from kthena.plugins.cluster import Read, StaticSource
from kthena.plugins.registry import Registry
from kthena.sandbox.pod_status import crashed_status, waiting_status
from tests.support.specs import plugin, role, rolling, serving, template

REGISTRY, NOTHING, GPU = Registry(), StaticSource(), "nvidia.com/gpu"


def model(image="app:v1", workers=0, **spec):
    pod = template(image, resources={"limits": {GPU: 1}})
    return serving(role(pod=pod, workers=workers), **{"replicas": 3} | spec)


def preview(simulator, new):
    world = simulator.world.holdings()
    owned = [
        (kind, view.body) for kind, views in [(POD, world.pods), *world.objects.items()] for view in views.values()
    ]
    running = Running(simulator.serving, owned, simulator.now)
    return live_impact(running, applied(simulator.serving, new), REGISTRY, NOTHING, NOTHING)


def up(manifest, **statuses):
    """`statuses` changes the entry pods of the groups that it names, such as `g0`."""
    simulator = simulate(manifest, REGISTRY, NOTHING)
    for group, status in statuses.items():
        pod = simulator.world.body(POD, f"llm-{group[1:]}-server-0-0")
        simulator.world.put(POD, pod | {"status": status(pod)})
    return simulator


def crashed(pod):
    return crashed_status(pod, 1, "Error", "")


def cannot_pull(pod):
    return waiting_status(pod, "ImagePullBackOff")


def test_a_rebuild_after_a_crash_is_not_the_edits_doing():
    result = preview(up(model(workers=1), g1=crashed), model(workers=1, replicas=4))

    assert [(each.rebuilt, each.added, each.replaced) for each in result.roles] == [(2, 2, 0)]
    assert result.notes[0].startswith("llm-1-server-0-0 (ContainerFailed) is not ready")


@pytest.mark.parametrize(("overdue", "notes"), [(-20, 0), (3000, 1)])
def test_a_pod_that_is_stuck_terminating_is_named(overdue, notes):
    simulator = up(model())
    going = {"metadata": {"deletionTimestamp": format_time(simulator.now - overdue)}}
    simulator.world.put(POD, merge_patch(simulator.world.body(POD, "llm-0-server-0-0"), going))

    result = preview(simulator, model("app:v2"))

    assert sum(note.startswith("llm-0-server-0-0 is stuck terminating") for note in result.notes) == notes


@pytest.mark.parametrize("failure", [crashed, cannot_pull])
def test_a_failing_group_is_not_counted_on_to_serve(failure):
    spec = {"replicas": 2, "rolloutStrategy": rolling(partition=1, maxUnavailable=2)}
    assert not preview(up(model(**spec)), model("app:v2", **spec)).outage
    assert preview(up(model(**spec), g0=failure), model("app:v2", **spec)).outage


def test_a_failing_group_does_not_recover_just_because_new_pods_have_come_up():
    chain = [plugin("progressive-rollout"), plugin("gateway-route", gateways=[{"name": "edge"}])]
    result = preview(up(model(plugins=chain), g0=cannot_pull, g1=crashed), model("app:v2", plugins=chain))
    # Each goes in a stage of its own, with no requests to finish.
    assert (result.roles[0].replaced, result.drains.groups) == (3, 1)


def test_only_pods_with_a_node_hold_devices_now():
    simulator = up(model())
    pod = simulator.world.body(POD, "llm-0-server-0-0")
    simulator.world.put(POD, pod | {"spec": pod["spec"] | {"nodeName": "a"}})
    assert preview(simulator, model()).devices == ({GPU: 1}, {GPU: 3}, {GPU: 3})


@pytest.mark.parametrize("chain", [[], [plugin("progressive-rollout")], [plugin("in-place-update")]])
def test_a_rollout_that_is_under_way_is_told_from_one_that_the_file_starts(chain):
    simulator = up(model(plugins=chain))
    simulator.apply(model("app:v2", plugins=chain))
    next(made for made in simulator.plans() if any(write.stops_pod for write in made.writes))
    same, other = (preview(simulator, model(image, plugins=chain)) for image in ("app:v2", "app:v3"))

    assert (same.restarts_pods, same.under_way) == (True, True)
    assert (other.restarts_pods, other.under_way) == (True, False)
    assert same.roles[0].reasons == ["entryTemplate.spec.containers[0].image changed"]


def test_an_edit_that_makes_a_rollout_under_way_rougher_is_not_excused_by_it():
    chain = [plugin("progressive-rollout")]
    simulator = up(model(plugins=chain))
    simulator.apply(model("app:v2", plugins=chain))
    next(simulator.plans())

    assert preview(simulator, model("app:v2", plugins=chain)).under_way
    assert not preview(simulator, model("app:v2", plugins=[])).under_way


def test_a_pause_stays_and_the_result_says_what_it_holds_back():
    result = preview(up(model(annotations={names.PAUSE: "true"})), model("app:v2"))

    assert not result.restarts_pods
    assert result.notes == ["it is paused, with 3 groups left to update when it is resumed"]


def test_a_live_spec_that_is_invalid_can_be_mended():
    simulator = up(model())
    simulator.apply(model(plugins=[plugin("no-such-plugin")]))
    simulator.settle()
    result = preview(simulator, model("app:v2", plugins=[]))

    assert (result.roles[0].replaced, result.under_way) == (3, False)


def test_the_files_objects_lie_over_the_clusters():
    def config(name, **data):
        return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}, "data": data}

    source = WithFiles(StaticSource([config("a", x="1", y="1"), config("b")]), [config("a", x="2"), config("c")])
    found = {each["metadata"]["name"]: each["data"] for each in source.objects(Read(CONFIG_MAP, "default"))}
    assert found == {"a": {"x": "2", "y": "1"}, "b": {}, "c": {}}


@pytest.mark.parametrize("text", ["{", "[]", json.dumps({"metadata": 1})])
def test_a_damaged_note_of_the_last_apply_drops_nothing(text):
    live = model(annotations={LAST_APPLIED: text}, revisionHistoryLimit=2)
    assert applied(live, model())["spec"] == live["spec"]
