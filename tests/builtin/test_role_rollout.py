import itertools
import os
import random
from collections import Counter

import pytest

from kthena.api import names
from kthena.client.client import ApiError
from kthena.k8s.kinds import POD
from kthena.k8s.times import format_time
from kthena.testing import Rejected, check_contract, render
from tests.builtin.test_autoscaler_roles import ask, of
from tests.builtin.test_volume_claims import stopped
from tests.simulation.cluster import NO_ROOM, Simulation, is_ready
from tests.simulation.oracle import place, uid
from tests.simulation.scenarios import condition, each_state, refuse_creates, running, uids
from tests.support.site import image
from tests.support.specs import BY_ROLE, plugin, role, serving, template
from tests.unit.command_line import diff


def paced(prefill="v1", decode="v1", counts=(2, 2), groups=3, budget=None, also=(), **config):
    roles = (
        role(name, count, pod=template(tag), **budget or {})
        for name, count, tag in zip(("prefill", "decode"), counts, (prefill, decode), strict=True)
    )
    return serving(*roles, replicas=groups, rolloutStrategy=BY_ROLE, plugins=[plugin("role-rollout", **config), *also])


def ready(simulation, tag=None):
    return [place(pod) for pod in simulation.server.pods.values() if is_ready(pod) and tag in (None, image(pod))]


def updated(simulation):
    return Counter(role for _, role, _ in ready(simulation, "v2"))


@pytest.mark.parametrize("seed", range(12))
def test_the_limits_hold_throughout_and_every_rollout_ends(seed):
    pick = random.Random(seed)
    counts, groups, most, skew = (pick.randint(1, 3), pick.randint(1, 4)), pick.randint(1, 4), pick.randint(1, 2), 20
    settings = {"counts": counts, "groups": groups, "maxUnavailableGroups": most, "maxSkewPercent": skew}
    settings["budget"] = pick.choice([None, {"maxUnavailable": 2}, {"maxUnavailable": 0, "maxSurge": 1}])
    settings["also"] = pick.sample([plugin("routed"), plugin("in-place-update")], pick.randint(0, 2))
    totals = {"prefill": counts[0] * groups, "decode": counts[1] * groups}
    simulation = running(paced(**settings))

    simulation.server.apply(paced("v2", "v2", **settings))

    for _ in each_state(simulation, restarting=seed % 2):
        have = Counter(each[:2] for each in ready(simulation))
        short = {n for n in range(groups) for name in totals if have[f"llm-{n}", name] < totals[name] // groups}
        assert len(short) <= most
        shares = {name: min(1, updated(simulation)[name] / total) for name, total in totals.items()}
        ahead = max(shares, key=shares.get)
        assert shares[ahead] - min(shares.values()) <= max(skew / 100, 1 / totals[ahead]) + 1e-9
    assert updated(simulation) == totals


@pytest.mark.parametrize("count", [1, 2, 3])
@pytest.mark.parametrize("surge", [1, 2])
def test_a_surge_that_goes_before_the_last_replacement_is_ready_waits_for_its_groups_turn(count, surge):
    settings = {"counts": (count, 1), "budget": {"maxUnavailable": 1, "maxSurge": surge}, "maxUnavailableGroups": 1}
    simulation = running(paced(**settings))

    simulation.server.apply(paced("v2", **settings))

    for _ in each_state(simulation):
        have = Counter(group for group, name, _ in ready(simulation) if name == "prefill")
        assert sum(have[f"llm-{n}"] < count for n in range(3)) <= 1
    assert updated(simulation) == {"prefill": 3 * count} and len(simulation.server.pods) == 3 * (count + 1)


def limit_room(monkeypatch, simulation, pods, limited_by, status=403):
    if limited_by == "quota":
        refusal = ApiError(status, "exceeded quota: pods")
        refuse_creates(monkeypatch, lambda _, dry_run: not dry_run and len(simulation.server.pods) >= pods and refusal)
    else:
        monkeypatch.setitem(NO_ROOM, "reason", {"scheduler": "Unschedulable", "queue": "SchedulingGated"}[limited_by])
        simulation.room = pods


@pytest.mark.parametrize("limited_by", ["scheduler", "queue", "quota"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("KTHENA_LONG", 24))))
def test_on_a_full_cluster_no_surge_stalls_the_rollout_or_breaks_a_limit(monkeypatch, seed, limited_by):
    pick = random.Random(seed)
    counts, groups, spare = (pick.randint(1, 3), pick.randint(1, 3)), pick.randint(2, 3), pick.randint(0, 2)
    most, skew = pick.randint(1, groups - 1), pick.choice([None, 0, 20, 50])
    settings = {"counts": counts, "groups": groups, "maxUnavailableGroups": most, "maxSkewPercent": skew}
    settings["also"] = [plugin("routed", drainSeconds=10), plugin("warm"), plugin("cool")][: pick.choice([0, 1, 3])]
    old, new = (paced(tag, tag, budget={"maxUnavailable": 1, "maxSurge": 1}, **settings) for tag in ("v1", "v2"))
    roles, totals = new["spec"]["template"]["roles"], {"prefill": counts[0] * groups, "decode": counts[1] * groups}
    if spare and pick.random() < 0.3:
        roles[0]["maxUnavailable"] = 0
    # The highest so far, since a role's share falls when its surge goes.
    shares = Counter()

    def check(*_):
        have = Counter(each[:2] for each in ready(simulation))
        lacking = [
            (n, each, each["replicas"] - have[f"llm-{n}", each["name"]]) for n in range(groups) for each in roles
        ]
        assert all(count <= each["maxUnavailable"] for _, each, count in lacking)
        assert len({n for n, _, count in lacking if count > 0}) <= most
        shares.update(Counter({name: min(1, updated(simulation)[name] / totals[name]) for name in totals}) - shares)
        for name, other in itertools.permutations(totals) if skew is not None else ():
            assert shares[name] - shares[other] <= max(skew / 100, 1 / totals[name]) + 1e-9

    simulation = running(old)
    simulation.before_write = check
    limit_room(monkeypatch, simulation, sum(totals.values()) + spare, limited_by)

    simulation.server.apply(new)

    # A refusal is not stored, so a restart begins the drain of a surge that makes way again. Such restarts must end.
    for _ in itertools.islice(each_state(simulation, restarting=seed % 2), 30 if limited_by == "quota" else None):
        check()
    for _ in each_state(simulation):
        check()
    assert updated(simulation) == totals and len(simulation.server.pods) == sum(totals.values())


def in_step(prefill, decode):
    return paced(prefill, decode, groups=2, budget={"maxUnavailable": 1, "maxSurge": 1}, maxSkewPercent=0)


def test_a_surge_that_a_replacement_has_overtaken_does_not_start_when_room_appears():
    simulation = running(in_step("v1", "v1"))
    simulation.room = 0
    simulation.server.apply(in_step("v2", "bad"))
    simulation.run()

    simulation.room = None
    simulation.run()

    assert updated(simulation) == {"prefill": 1}


def test_a_surge_that_a_queue_holds_for_a_moment_is_made_once(monkeypatch):
    simulation = running(in_step("v1", "v1"))
    limit_room(monkeypatch, simulation, 0, "queue")
    before = uids(simulation)
    simulation.server.apply(in_step("v2", "v2"))
    simulation.quiesce()
    surges = uids(simulation).items() - before.items()

    simulation.run_nodes()
    simulation.server.now += 5
    simulation.quiesce()

    assert surges and uids(simulation).items() == before.items() | surges


def test_a_surge_that_the_rollout_waits_beside_is_not_said_to_be_stopping():
    settings = {"groups": 1, "budget": {"maxUnavailable": 0, "maxSurge": 1}, "maxSkewPercent": 0}
    simulation = running(paced(**settings))

    simulation.server.apply(paced("v2", "bad", **settings))
    simulation.settle()

    assert "waiting for the surge in group llm-0 to end" in condition(simulation, "Stalled")["message"]


def run_where_none_fits(simulation, is_unplaced):
    """All other pods have room. Gives how often each pod was made."""
    made = Counter()
    for _ in range(30):
        made.update(write for write in simulation.quiesce() if write.startswith("create Pod"))
        for name, pod in list(simulation.server.pods.items()):
            if "deletionTimestamp" in pod["metadata"]:
                simulation.stuck.discard(uid(pod))
            elif "status" not in pod and is_unplaced(name, image(pod)):
                simulation.server.report(name, "pending")
                simulation.stuck.add(uid(pod))
        simulation.run_nodes()
    return made


def test_no_surge_is_made_again_and_again_beside_a_replacement_that_never_finds_a_node():
    simulation, manifest = running(in_step("v1", "v1")), in_step("v2", "huge")
    manifest["spec"]["template"]["roles"][0]["maxUnavailable"] = 0

    simulation.server.apply(manifest)
    made = run_where_none_fits(simulation, lambda _, tag: tag == "huge")

    assert max(made.values()) == 1 and len(made) >= 3


@pytest.mark.parametrize(
    ("is_unplaced", "groups"),
    [
        (lambda name, tag: (name, tag) == ("llm-0-decode-0-0", "v1"), 2),
        (lambda name, _: name == "llm-0-router-0-0", 2),
        (lambda name, _: name.startswith("llm-2-"), 3),
    ],
    ids=["the-edit-mends-it", "unchanged-role", "new-group"],
)
def test_a_pod_with_no_node_that_the_rollout_did_not_make_holds_no_surge_back(is_unplaced, groups):
    def manifest(tag):
        made = paced(tag, tag, groups=groups, budget={"maxUnavailable": 0, "maxSurge": 1}, maxSkewPercent=50)
        made["spec"]["template"]["roles"].append(role("router", 2))
        return made

    simulation = Simulation()
    simulation.server.apply(manifest("v1"))
    run_where_none_fits(simulation, is_unplaced)

    simulation.server.apply(manifest("v2"))
    run_where_none_fits(simulation, is_unplaced)

    assert updated(simulation) == {"prefill": 4, "decode": 4}


def test_a_drain_that_a_surge_covers_goes_on_when_its_replica_has_lost_its_ready_hooks():
    chain = plugin("routed", drainSeconds=10), plugin("warm"), plugin("cool")
    settings = {"groups": 2, "budget": {"maxUnavailable": 1, "maxSurge": 2, "partition": 1}, "also": chain}
    simulation = running(paced(maxUnavailableGroups=1, **settings))

    simulation.server.apply(paced("v2", maxUnavailableGroups=1, **settings))
    simulation.settle()

    assert updated(simulation) == {"prefill": 2}


def test_without_it_a_role_goes_down_in_every_group_at_once(tmp_path):
    def fewest_serving(chain):
        old, new = (paced(tag, counts=(1, 1), maxUnavailableGroups="34%") for tag in ("v1", "v2"))
        old, new = (each | {"spec": each["spec"] | chain} for each in (old, new))
        return diff(tmp_path, old, new, "-o", "json").json["llm"]["fewestServing"]

    assert (fewest_serving({"plugins": []}), fewest_serving({})) == (0, 2)


def test_a_broken_decode_holds_prefill_back_until_it_is_mended():
    simulation = running(paced(maxSkewPercent=34))

    simulation.server.apply(paced("v2", "bad", maxSkewPercent=34))
    simulation.settle()

    assert updated(simulation) == {"prefill": 2}
    held = condition(simulation, "RolesUpdated")
    assert held["reason"] == "Paced" and "prefill waits for decode to catch up: 0 of its 6" in held["message"]

    simulation.server.apply(paced("v2", "v2", maxSkewPercent=34))
    simulation.settle()
    assert updated(simulation) == {"prefill": 6, "decode": 6} and not condition(simulation, "RolesUpdated")


def test_an_unchanged_role_and_a_partition_hold_nothing_back():
    simulation = running(paced(budget={"partition": 1}, maxSkewPercent=0))

    simulation.server.apply(paced("v2", budget={"partition": 1}, maxSkewPercent=0))
    simulation.settle()
    assert updated(simulation) == {"prefill": 3}

    simulation.server.apply(paced("v2", "v2", budget={"partition": 1}, maxSkewPercent=0))
    simulation.settle()
    assert updated(simulation) == {"prefill": 3, "decode": 3}


def test_a_scale_up_that_does_not_fit_does_not_use_the_limit_up():
    simulation = running(paced(maxUnavailableGroups=1))
    simulation.room = 0
    simulation.server.apply(paced(counts=(2, 3), maxUnavailableGroups=1))
    simulation.run()

    simulation.server.apply(paced("v2", counts=(2, 3), maxUnavailableGroups=1))
    simulation.run()

    assert sum(image(pod) == "v2" for pod in simulation.server.pods.values()) == 1


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (paced(), "give maxUnavailableGroups, maxSkewPercent or both"),
        (paced(maxUnavailableGroups="0%"), "must be above 0"),
        (paced(maxSkewPercent=101), "config.maxSkewPercent"),
        (serving(plugins=[plugin("role-rollout", maxSkewPercent=5)]), "must be RoleRollingUpdate"),
    ],
)
def test_bad_config_is_named(manifest, message):
    with pytest.raises(Rejected, match=message):
        render(manifest)


def test_one_group_at_a_time_on_a_real_server(site):
    settings = {"counts": (1, 1), "maxUnavailableGroups": 1, "maxSkewPercent": 0}
    check_contract(paced(**settings))
    site.up(paced(**settings))
    history = site.history()

    site.up(paced("v2", "v2", **settings))

    assert history.fewest_ready(2) == 2
    assert set(site.images().values()) == {"v2"}


def test_surges_that_a_real_quota_refuses_make_way_for_replacements(site):
    settings = {"counts": (1, 1), "groups": 2, "budget": {"maxUnavailable": 1, "maxSurge": 1}, "maxSkewPercent": 0}
    site.up(paced(**settings))
    site.limit_pods(4)

    site.up(paced("v2", "v2", **settings))

    assert list(site.images().values()) == ["v2"] * 4


def test_a_scale_up_that_does_not_fit_holds_no_other_role_back():
    simulation = running(paced(counts=(4, 1), groups=1, maxSkewPercent=20))
    simulation.server.apply(paced("v2", "v2", counts=(4, 1), groups=1, maxSkewPercent=20))
    next(None for _ in each_state(simulation) if updated(simulation)["decode"])

    simulation.server.apply(paced("v2", "v2", counts=(4, 4), groups=1, maxSkewPercent=20))
    for _ in range(20):
        simulation.quiesce()
        for name, pod in list(simulation.server.pods.items()):
            if "deletionTimestamp" in pod["metadata"]:
                simulation.server.remove(POD, name)
            elif "status" not in pod:
                simulation.server.report(name, "pending" if "decode" in name else "ready")

    assert updated(simulation) == {"prefill": 4, "decode": 1}


@pytest.mark.parametrize("peak", [None, 16], ids=["down", "up-with-no-room-and-down"])
@pytest.mark.parametrize("also", [(), (plugin("routed"),)], ids=["plain", "routed"])
def test_scaling_the_slow_role_does_not_let_the_other_run_ahead(peak, also):
    settings = {"counts": (8, 8), "groups": 1, "budget": {"maxUnavailable": 8}, "maxSkewPercent": 10}
    settings["also"] = [of("decode", maxReplicas=16), *also]
    simulation = running(paced(**settings))
    simulation.server.apply(paced("v2", "v2", **settings))
    next(True for _ in each_state(simulation) if updated(simulation)["decode"] >= 2)

    simulation.room = 0
    for count in filter(None, (peak, 2)):
        ask(simulation, count)
        simulation.run_for(30)

    assert sum(role == "prefill" for _, role, _ in ready(simulation, "v1")) >= 5


def groups_with(simulation, name):
    return len({group for group, own, _ in ready(simulation) if own == name})


@pytest.mark.parametrize("by_hand", [False, True], ids=["autoscaler", "by-hand"])
@pytest.mark.parametrize("tag", ["v2", "bad"])
@pytest.mark.parametrize("also", [None, "routed", "in-place-update"])
def test_replicas_that_a_scale_down_removes_cover_no_stop(also, tag, by_hand):
    chain = [*[of("decode")] * (not by_hand), *([plugin(also)] if also else [])]
    settings = {"maxUnavailableGroups": 1, "also": chain}
    simulation = running(paced(counts=(1, 2), **settings))

    simulation.server.apply(paced("v1", tag, counts=(1, 1 if by_hand else 2), **settings))
    if not by_hand:
        simulation.quiesce()
        ask(simulation, 3)

    assert min(groups_with(simulation, "decode") for _ in each_state(simulation)) == 2


def restarted(simulation, manifest, *keys):
    simulation.server.now += 100
    annotations = manifest["metadata"].get("annotations", {}) | dict.fromkeys(keys, format_time(simulation.server.now))
    simulation.server.now += 5
    manifest["metadata"]["annotations"] = annotations
    simulation.server.apply(manifest)
    return uids(simulation)


def test_a_restart_keeps_the_roles_in_step_too():
    manifest = paced(counts=(10, 1), groups=1, maxSkewPercent=10)
    simulation = running(manifest)

    before = restarted(simulation, manifest, names.RESTARTED_AT)
    run_where_none_fits(simulation, lambda name, _: "decode" in name)

    assert sorted(name.split("-")[2] for name, _ in uids(simulation).items() - before.items()) == ["decode", "prefill"]


def test_a_role_that_was_restarted_earlier_holds_no_later_restart_back():
    manifest = paced(counts=(4, 1), groups=1, maxSkewPercent=10)
    simulation = running(manifest)
    restarted(simulation, manifest, names.role_restarted_at("decode"))
    run_where_none_fits(simulation, lambda name, _: "decode" in name)

    before = restarted(simulation, manifest, names.role_restarted_at("prefill"))
    run_where_none_fits(simulation, lambda name, _: "decode" in name)

    assert len(uids(simulation).items() - before.items()) == 4


@pytest.mark.parametrize("limited_by", ["scheduler", "quota"])
@pytest.mark.parametrize("history", ["added", "from-the-start", "stopped"])
def test_a_new_group_that_does_not_fit_is_left_out_of_the_shares(monkeypatch, history, limited_by):
    def model(tag, groups):
        return paced(tag, tag, groups=groups, maxSkewPercent=20, also=[plugin("in-place-update")])

    simulation = Simulation()
    limit_room(monkeypatch, simulation, 8, limited_by)
    before = {"added": [model("v1", 2)], "stopped": [model("v1", 3), stopped(model("v1", 3))]}
    for manifest in (*before.get(history, ()), model("v1", 3)):
        simulation.server.apply(manifest)
        simulation.run_for(100)
    simulation.restart()
    running_before = Counter(name for _, name, _ in ready(simulation))

    simulation.server.apply(model("v2", 3))
    simulation.run_for(3000)

    assert updated(simulation) == running_before and running_before.total() == 8


@pytest.mark.parametrize("status", [400, 403, 422])
def test_surges_make_way_whoever_enforces_the_quota(monkeypatch, status):
    simulation = running(in_step("v1", "v1"))
    limit_room(monkeypatch, simulation, 8, "quota", status)

    simulation.server.apply(in_step("v2", "v2"))
    simulation.run_for(1000)

    assert updated(simulation) == {"prefill": 4, "decode": 4}


@pytest.mark.parametrize("status", [429, 500])
@pytest.mark.parametrize("failing", range(1, 7))
def test_a_create_that_fails_once_is_no_reason_to_give_up_a_surge(monkeypatch, failing, status):
    settings = {"counts": (4, 4), "groups": 1, "budget": {"maxUnavailable": 1, "maxSurge": 1}, "maxSkewPercent": 20}
    simulation, tries, made = running(paced(**settings)), itertools.count(1), []
    refuse_creates(monkeypatch, lambda _, dry_run: not dry_run and next(tries) == failing and ApiError(status, "busy"))
    simulation.before_write = lambda verb, kind, obj: (verb, kind) == ("create", POD) and made.append(place(obj))

    simulation.server.apply(paced("v2", "v2", **settings))
    simulation.settle()

    assert len(made) == len(set(made)) > failing
