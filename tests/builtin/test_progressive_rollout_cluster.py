"""progressive-rollout on a real API server, with the real scheduler. Scenarios run side by side to save time."""

from itertools import groupby

import pytest
from typer.testing import CliRunner

from kthena import Kind, Label, find_condition
from kthena.api import names
from kthena.api.problems import UserError
from kthena.cli import app
from kthena.k8s.kinds import POD
from kthena.sandbox.nodes import BEHAVIOUR, NODE, node
from tests.support.plugins import DEPLOYMENT
from tests.support.site import SERVICE, Site, image
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

ROUTE = Kind("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes")
GATEWAY_ROUTE = plugin("gateway-route", gateways=[{"name": "gw"}])
GPUS = {"resources": {"limits": {"nvidia.com/gpu": 8}}}
POOL = {"pool": "exactly-five"}


def staged(image, replicas=5, *, routed=True, gpus=False, strategy_spec=None, **config):
    pod = template(image, pod={"nodeSelector": POOL}, **GPUS) if gpus else template(image)
    plugins = [plugin("progressive-rollout", **{"stepPercent": 20, "drainSeconds": 0.05} | config)]
    spec = {"rolloutStrategy": strategy_spec} if strategy_spec else {}
    return serving(role(pod=pod), replicas=replicas, plugins=plugins + [GATEWAY_ROUTE] * routed, **spec)


@pytest.fixture
def sites(site):
    """Gives namespaces, each with one of these manifests up."""

    def bring_up(*manifests):
        made = [Site(site.box) for _ in manifests]
        for each, manifest in zip(made, manifests, strict=True):
            site.cleanup.callback(each.close)
            each.apply(manifest)
        for each in made:
            each.available()
        return made

    return bring_up


def rollout(site, *arguments):
    """What `kthena rollout` prints, and its error if it has one."""
    where = ["--kubeconfig", str(site.box.kubeconfig), "-n", site.namespace]
    result = CliRunner().invoke(app, ["rollout", *arguments, "llm", *where])
    assert result.exit_code == 0 or isinstance(result.exception, UserError), result.exception
    return result.output + (f"error: {result.exception}" if result.exception else "")


def images(site):
    return sorted(site.images().values())


def ends(site, expected, reason="Complete"):
    site.condition("RolledOut", reason == "Complete", reason)
    site.until(lambda: images(site) == sorted(expected), f"the groups {expected}")


def at_stage(site, number):
    def pausing():
        steering = site.record().steering
        return steering.summary.startswith(f"stage {number} ") and "stay healthy" in (steering.waiting or "")

    site.seen()
    site.until(pausing, f"the pause after stage {number}")


def time_out(site, **options):
    """Rolls out an image that cannot be pulled, and cuts the timeout once its group exists."""
    site.apply(staged("missing", **options))
    site.condition("PodsHealthy", False, "ImagePullBackOff")
    site.apply(staged("missing", stageTimeoutSeconds=0.1, **options))


def weights(route):
    return {each["name"]: each["weight"] for each in route["spec"]["rules"][0]["backendRefs"]}


def backend(revision):
    return f"llm-{revision}-kthena-workload-svc"


def watch_route(site):
    """Gives a list that grows by each version of the route's weights."""
    site.until(lambda: backend(site.status()["updateRevision"]) in weights(site.list(ROUTE)[0]), "the route")
    listed = site.api.run(site.api.client.request("GET", ROUTE.path(site.namespace)))
    seen = [weights(listed["items"][0])]

    async def watch():
        async for event in site.api.client.watch(ROUTE, site.namespace, listed["metadata"]["resourceVersion"], {}):
            if event["type"] == "MODIFIED":
                seen.append(weights(event["object"]))

    site.cleanup.callback(site.api.spawn(watch()).cancel)
    return seen


def shares(site, seen, revision, last):
    site.until(lambda: len(seen) > 1 and seen[-1] == {backend(last): 100}, "the route's last weights")
    assert all(sum(each.values()) == 100 and all(each.values()) for each in seen)
    return [share for share, _ in groupby(each.get(backend(revision), 0) for each in seen)]


def test_availability_drains_before_it_deletes_and_traffic_follows_the_stages(site):
    old = site.up(staged("A"))["status"]["updateRevision"]
    pods, route = site.history(), watch_route(site)

    site.apply(staged("B", drainSeconds=1000))
    site.until(lambda: site.record().groups[4].drained_at, "the drain")
    draining = site.get(POD, "llm-4-server-0-0")["metadata"]
    assert Label.SERVING not in draining["labels"] and "deletionTimestamp" not in draining
    site.apply(staged("B"))

    assert rollout(site, "status").endswith("llm is rolled out\n")
    new = site.status()["updateRevision"]
    assert images(site) == ["B"] * 5 and (pods.fewest_ready(1), pods.most_existing()) == (5, 6)
    # Between two stages there are six groups in traffic for a moment.
    assert [share for share in shares(site, route, new, new) if share % 20 == 0] == [0, 20, 40, 60, 80, 100]
    for state in pods.states():
        labels = [(Label.SERVING in pod["metadata"]["labels"], "deletionTimestamp" in pod["metadata"]) for pod in state]
        assert (True, True) not in labels and labels.count((True, False)) >= 5
    site.until(lambda: backend(old) not in site.names(SERVICE), "the old backend to go")


def test_with_exactly_enough_gpus(site):
    for index in range(5):
        site.api.create(node(f"exact-{index}", 8, POOL))
        site.cleanup.callback(site.api.delete, NODE, f"exact-{index}")
    options = {"gpus": True, "routed": False}
    site.up(staged("A", **options))
    before = site.uids()

    # availability has no room. It says so, times out, and costs no group.
    site.apply(staged("B", **options))
    site.until(lambda: "Insufficient nvidia.com/gpu" in site.condition("RolledOut", "Unknown")["message"], "the cause")
    site.apply(staged("B", stageTimeoutSeconds=0.1, **options))
    message = site.condition("RolledOut", False, "RolledBack")["message"]
    assert "stage 1 timed out after 0.1 s: group llm-5 is not ready: Unschedulable" in message
    assert site.uids() == before

    # resourceUtil needs none.
    pods = site.history()
    site.apply(staged("B", strategy="resourceUtil", **options))
    assert rollout(site, "retry") == "llm is asked to retry\n"
    ends(site, "BBBBB")
    assert (pods.fewest_ready(1), pods.most_existing()) == (4, 5)
    assert sum(pods.created().values()) == 5

    # It waits for the old pod to be gone. By then another tenant has its GPUs, and nothing more is deleted.
    before, first = site.uids(), "llm-4-server-0-0"
    slow = site.patch(POD, first, {"metadata": {"annotations": {BEHAVIOUR: "stuck"}}})
    site.apply(staged("C", strategy="resourceUtil", **options))
    site.until(lambda: "still terminating" in site.condition("RolledOut", "Unknown")["message"], "the wait")
    assert site.uids() == before
    tenant = template("other", pod={"nodeName": slow["spec"]["nodeName"]}, **GPUS)
    site.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "tenant"}, **tenant})
    site.delete(POD, first, gracePeriodSeconds=0)
    site.until(lambda: "Unschedulable" in site.condition("RolledOut", "Unknown")["message"], "the cause")
    site.apply(staged("C", strategy="resourceUtil", stageTimeoutSeconds=0.1, **options))
    site.condition("RolledOut", False, "RollingBack")
    site.until(lambda: site.images().get(first) == "B", "the old revision's group to be made again")
    del before[first]
    assert before.items() <= site.uids().items()
    site.delete(POD, "tenant", gracePeriodSeconds=0)
    ends(site, "BBBBB", "RolledBack")
    assert before.items() <= site.uids().items()


def test_promote_pause_abort_and_retry(site):
    old = site.up(staged("A"))["status"]["updateRevision"]
    pods, route = site.history(), watch_route(site)
    assert rollout(site, "abort") == "error: cannot abort llm: no rollout is under way"
    edited = site.apply(staged("B", pauseSeconds=1000))
    at_stage(site, 1)
    new = site.status()["updateRevision"]

    assert rollout(site, "promote") == "llm is asked to promote\n"
    at_stage(site, 2)
    shown = rollout(site, "status", "--no-watch")
    assert shown.startswith(f"stage 2 of 5: 2 of 5 groups (40%) on {new}; ") and shown.endswith(" s left\n")
    assert f"{old} has 3 with 60% of traffic" in shown and f"{new} has 2 with 40% of traffic" in shown
    assert rollout(site, "retry").endswith("You can promote or abort it")

    rollout(site, "pause")
    site.condition("RolledOut", "Unknown", "Paused")
    assert rollout(site, "status", "--no-watch").endswith("paused; the stage's clock is stopped\n")
    rollout(site, "resume")

    rollout(site, "abort")
    ends(site, "AAAAA", "RolledBack")
    message = f"revision {new} was rolled back to {old}: it was aborted"
    assert (site.event("RolledBack")["type"], site.event("RolledBack")["message"]) == ("Warning", message)
    assert rollout(site, "status").endswith(f"error: llm is not rolled out: RolledBack: {message}")
    assert [share for share in shares(site, route, new, old) if share % 20 == 0] == [0, 20, 40, 20, 0]
    assert (site.get()["spec"], site.get()["metadata"]["generation"]) == (edited["spec"], 2)
    assert (pods.fewest_ready(1), pods.most_existing()) == (5, 6)

    rollout(site, "retry")
    at_stage(site, 1)
    assert images(site) == [*"AAAAB"]


def test_a_bad_image_is_rolled_back_or_held_and_a_restart_forgets_nothing(site, sites):
    options = {"replicas": 3, "routed": False, "strategy": "resourceUtil"}
    back, held, paused, moving = sites(*[staged("A", **options)] * 3, staged("A", 3))
    paused.apply(staged("unready", **options))
    time_out(back, **options)
    time_out(held, onTimeout="Hold", **options)
    ends(back, "AAA", "RolledBack")
    held.condition("RolledOut", False, "Held")
    paused.until(lambda: "unready" in images(paused), "the new group")
    deadline = paused.record().steering.deadline
    before = back.uids()
    pods = moving.history()
    moving.apply(staged("B", 3))
    moving.until(lambda: "B" in images(moving), "the rollout to start")

    site.stop_controller(kill=True)
    site.start_controller()

    ends(moving, "BBB")
    assert (pods.fewest_ready(1), pods.most_existing(), sum(pods.created().values())) == (3, 4, 3)
    back.scale(4)
    ends(back, "AAAA", "RolledBack")
    assert before.items() <= back.uids().items() and len(back.events("RolledBack")) == 1
    assert images(held) == ["A", "A", "missing"] and "Held: " in rollout(held, "status")

    # A pause stops the clock, so the deadline moves.
    assert paused.record().steering.deadline == deadline
    rollout(paused, "pause")
    paused.until(lambda: paused.record().steering.deadline is None, "the clock to stop")
    rollout(paused, "resume")
    assert paused.until(lambda: paused.record().steering.deadline, "the clock to run") > deadline

    for each in (back, held):
        each.apply(staged("B", **options))
    for each in (back, held):
        ends(each, "BBB")


def test_a_third_revision_a_revert_and_a_change_of_replicas_in_mid_rollout(sites):
    third, reverted, scaled = all_three = sites(*[staged("A", 3, routed=False)] * 3)
    for site in all_three:
        site.apply(staged("B", 3, routed=False, pauseSeconds=1000))
    for site in all_three:
        at_stage(site, 1)
    pods, kept = third.history(), {name: uid for name, uid in reverted.uids().items() if name < "llm-2"}

    third.apply(staged("C", 3, routed=False, pauseSeconds=1000))
    reverted.apply(staged("A", 3, routed=False, pauseSeconds=1000))
    scaled.scale(6)

    at_stage(third, 1)
    assert images(third) == [*"AAC"]
    third.apply(staged("C", 3, routed=False))
    scaled.until(lambda: images(scaled) == [*"AAAABB"], "the stage to keep its share")
    scaled.apply(staged("B", 2, routed=False))
    ends(third, "CCC")
    ends(reverted, "AAA")
    ends(scaled, "BB")
    assert (pods.fewest_ready(1), pods.most_existing()) == (3, 4)
    assert len(kept) == 2 and kept.items() <= reverted.uids().items()


def test_no_replicas_one_replica_a_partition_and_a_rollout_by_role(sites):
    split = {"replicas": 4, "routed": False, "strategy_spec": rolling(partition=2)}
    none, one, in_place, partitioned, plain = sites(
        staged("A", 0), staged("A", 1), staged("A", 1), staged("A", **split), serving()
    )
    pods, route = one.history(), watch_route(one)
    protected = {name: uid for name, uid in partitioned.uids().items() if name < "llm-2"}

    none.apply(staged("B", 0))
    one.apply(staged("B", 1))
    partitioned.apply(staged("B", **split))
    time_out(in_place, replicas=1, strategy="resourceUtil")
    assert "no plugin steers its rollouts" in rollout(plain, "promote")
    plain.apply(staged("A", 1, strategy_spec=BY_ROLE))

    ends(none, "")
    made = none.history()
    none.scale(2)
    ends(none, "BB")
    assert {image(pod) for state in made.states() for pod in state} == {"B"}
    ends(one, "B")
    new = one.status()["updateRevision"]
    assert pods.fewest_ready(1) == 1 and shares(one, route, new, new) == [0, 50, 100]
    ends(in_place, "A", "RolledBack")
    ends(partitioned, "AABB")
    assert len(protected) == 2 and protected.items() <= partitioned.uids().items()
    assert "cannot be used with RoleRollingUpdate" in plain.condition("SpecValid", False)["message"]


def test_a_merge_at_night_is_a_canary_in_the_morning_and_an_undo_has_no_pauses(site, sites):
    def manifest(image, replicas=2, **config):
        return staged(image, replicas, **{"routed": False, "pauseSeconds": 1000} | config)

    def without_history(made):
        return made | {"spec": made["spec"] | {"revisionHistoryLimit": 0}}

    site.apply(manifest("A"))
    night, refused = sites(*[without_history(manifest("A"))] * 2)
    site.available()
    site.apply(manifest("B", pauseSeconds=0))
    night.scale(0)
    refused.annotate(names.STOP, "true")
    night.until(lambda: not (night.pods() or refused.pods()), "the pods to go")
    forbidden = without_history(manifest("B"))
    forbidden["spec"]["template"]["roles"][0]["entryTemplate"]["spec"]["priorityClassName"] = "no-such-class"
    refused.apply(forbidden)
    night.apply(without_history(manifest("missing", 0)))
    night.seen()
    ends(site, "BB")
    site.up(manifest("B"))
    pods = site.history()

    night.scale(2)
    refused.annotate(names.STOP, None)
    assert rollout(site, "undo").startswith("llm is going back to revision 1 ")

    night.condition("PodsHealthy", False, "ImagePullBackOff")
    assert images(night) == ["A", "missing"]
    night.apply(without_history(manifest("missing", stageTimeoutSeconds=0.1)))
    ends(night, "AA", "RolledBack")
    refused.condition("SpecValid", False, "PodRefused")
    refused.until(lambda: images(refused) == ["A"], "the old revision's group")
    ends(site, "AA")
    assert (pods.fewest_ready(1), pods.most_existing()) == (2, 3)

    rollout(site, "pause")
    site.seen()
    assert rollout(site, "undo").endswith("it is paused, so run `kthena rollout resume llm` too\n")
    assert site.get()["metadata"]["annotations"][names.PAUSE] == "true"


def growing(image, role_replicas=1, also=(), **config):
    """Four groups, moved one a stage, whose pods stay Pending until the test starts them."""
    steering = plugin("progressive-rollout", stepPercent=25, drainSeconds=0.05, pauseSeconds=1000, **config)
    server = role(replicas=role_replicas, pod=template(image, behaviour="manual"))
    return serving(server, replicas=4, plugins=[steering, GATEWAY_ROUTE, *also])


def start_until(site, expected, reason):
    """Starts pods and pickers as they appear, until the groups have these images and `RolledOut` has this reason."""

    def arrived():
        for name, pod in site.pods().items():
            if pod["status"]["phase"] == "Pending":
                site.set_ready(name)
        for each in site.list(DEPLOYMENT):
            counts = dict.fromkeys(("replicas", "updatedReplicas", "readyReplicas", "availableReplicas"), 1)
            status = counts | {"observedGeneration": each["metadata"]["generation"]}
            site.patch(DEPLOYMENT, each["metadata"]["name"], {"status": status}, "status")
        shown = find_condition(site.get(), "RolledOut") or {}
        return images(site) == [*expected] and len(site.in_traffic()) == 4 and shown.get("reason") == reason

    site.until(arrived, f"the groups {expected}")


@pytest.mark.parametrize(("strategy", "fewest"), [("availability", 4), ("resourceUtil", 3)])
def test_groups_whose_role_is_growing_keep_serving_through_a_timeout_and_a_rollback(site, strategy, fewest):
    site.apply(growing("A", strategy=strategy))
    start_until(site, "AAAA", "Complete")
    site.apply(growing("B", strategy=strategy))
    start_until(site, "AAAB", "Pausing")
    for stage in ("AABB", "ABBB"):
        rollout(site, "promote")
        start_until(site, stage, "Pausing")
    pods = site.history()

    site.apply(growing("B", 2, strategy=strategy, stageTimeoutSeconds=0.1))
    site.until(lambda: any(name.endswith("-server-1-0") for name in site.pods()), "the role to grow")
    site.settled()
    # Whether or not the stage has timed out by now.
    rollout(site, "abort")
    site.condition("RolledOut", False, "RollingBack")
    site.settled()

    assert min(sum(Label.SERVING in pod["metadata"]["labels"] for pod in state) for state in pods.states()) >= fewest


@pytest.mark.parametrize("also", [(), (plugin("endpoint-picker"),)], ids=["services", "pools"])
def test_a_canary_keeps_its_weights_while_a_role_is_growing(site, also):
    site.apply(growing("A", also=also))
    start_until(site, "AAAA", "Complete")
    site.apply(growing("B", also=also))
    start_until(site, "AAAB", "Pausing")
    site.until(lambda: sorted(weights(site.list(ROUTE)[0]).values()) == [25, 75], "the canary's weights")
    site.settled()
    (before,) = site.list(ROUTE)

    site.apply(growing("B", 2, also=also))
    site.until(lambda: len(site.pods()) == 8, "the role to grow")
    site.settled()

    (after,) = site.list(ROUTE)
    assert weights(after) == weights(before) and len(site.in_traffic()) == 4
    assert after["metadata"]["generation"] == before["metadata"]["generation"], "the route changed for a moment"
