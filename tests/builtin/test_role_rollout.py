import random
from collections import Counter

import pytest

from kthena.k8s.kinds import POD
from kthena.testing import Rejected, check_contract, render
from tests.builtin.test_autoscaler_roles import ask, of
from tests.simulation.cluster import is_ready
from tests.simulation.oracle import place
from tests.simulation.scenarios import condition, each_state, running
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
    simulation.full = True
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

    simulation.full = True
    for count in filter(None, (peak, 2)):
        ask(simulation, count)
        simulation.run_for(30)

    assert sum(role == "prefill" for _, role, _ in ready(simulation, "v1")) >= 5
