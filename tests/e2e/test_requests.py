"""Requests through the real gateway during planned changes, with default settings unless a change says otherwise."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from tests.e2e.real_site import GATEWAY, RealSite, engine
from tests.support.load import Load, ask
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving

pytestmark = pytest.mark.usefixtures("kthena_image")
# An answer of 15 s outlasts the default drain of 10 s.
LONG_ANSWERS = {"max_tokens": 15, "seconds_per_token": 1}


def model(version="v1", groups=2, replicas=1, also=(), route=None, **spec):
    chain = [plugin("gateway-route", gateways=[{"name": "gw"}], **route or {}), *also]
    return serving(role(replicas=replicas, pod=engine(version)), replicas=groups, plugins=chain, **spec)


@contextmanager
def under_load(site, manifest, *, kept=0, **request):
    """Sends 20 requests a second from before the block until all but `kept` of the first pods are gone."""
    site.apply(GATEWAY)
    site.up(manifest)
    before, url, silent = site.uids().items(), site.chat_url(), set(site.uids())

    def all_have_answered():
        silent.discard(ask(url, max_tokens=1).pod)
        return not silent

    # A gateway finds pods one by one, and stopping a pod that gets no request would show nothing.
    site.until(all_have_answered, "every pod to answer through the gateway")
    with Load(url, **request) as load:
        site.until(lambda: load.sent > 20, "a second of load")
        yield load
        site.until(lambda: len(before & site.uids().items()) <= kept, "the old pods to be gone")
        site.condition("Available", True)
        sent = load.sent
        site.until(lambda: load.sent > sent + 60, "three more seconds of load")


def edit(kept=0, to=None, request=None, **fields):
    """A change from `model(**fields)` to the same with the fields in `to`, by default the next version."""

    def change(site):
        with under_load(site, model(**fields), kept=kept, **request or {}) as load:
            site.apply(model(**fields | (to or {"version": "v2"})))
        assert load.answers[-1].model == ("v1" if to else "v2") or load.failures
        return load

    return change


def restart(site):
    with under_load(site, model()) as load:
        site.kthena("rollout", "restart", "llm")
    return load


def rollback(site):
    stages = [plugin("progressive-rollout", pauseSeconds=600)]
    with under_load(site, model(also=stages), kept=1) as load:
        site.apply(model("v2", also=stages))
        site.condition("RolledOut", "Unknown", "Pausing")
        site.kthena("rollout", "abort", "llm")
        site.condition("RolledOut", False, "RolledBack")
        site.until(lambda: len(site.uids()) == 2, "the canary to be gone")
    models = [answer.model for answer in load.answers]
    assert "v2" in models and "v2" not in models[-40:]
    return load


CHANGES = {
    "staged-availability": edit(also=[plugin("progressive-rollout")]),
    "staged-resourceUtil": edit(also=[plugin("progressive-rollout", strategy="resourceUtil")]),
    "rollback": rollback,
    "long-answers": edit(also=[plugin("request-drain")], request=LONG_ANSWERS),
    "rolling-update": edit(),
    "role-update": edit(groups=1, replicas=2, rolloutStrategy=BY_ROLE),
    "restart": restart,
    "surge": edit(groups=1, rolloutStrategy=rolling(maxSurge=1, maxUnavailable=0)),
    "fewer-groups": edit(groups=3, to={"groups": 1}, kept=1),
    "fewer-replicas": edit(groups=1, replicas=3, to={"replicas": 1}, kept=1),
}
# With no failure seen in these, the zeros of the others would mean nothing.
CONTROLS = {
    "no-drain": edit(route={"drainSeconds": 0}),
    "long-answers-without-request-drain": edit(to={"groups": 1}, kept=1, request=LONG_ANSWERS),
}


@pytest.fixture(scope="module")
def outcomes(request, real_sandbox, kthena_image):
    """Most of a change is waiting, so the selected ones run a few at a time, each in a namespace of its own."""

    def run(change):
        with closing(RealSite(real_sandbox)) as site:
            return change(site)

    specs = (getattr(item, "callspec", None) for item in request.session.items if item.module is request.module)
    selected = [spec.params["name"] for spec in specs if spec]
    with ThreadPoolExecutor(3) as pool:
        return {name: pool.submit(run, (CHANGES | CONTROLS)[name]) for name in selected}


@pytest.mark.parametrize("name", CHANGES)
def test_a_planned_change_fails_no_request(outcomes, name):
    load = outcomes[name].result()

    print(f"{name}: {dict(load.verdicts)}")
    assert not load.failures


@pytest.mark.parametrize("name", CONTROLS)
def test_the_same_load_sees_failures_when_pods_are_not_drained(outcomes, name):
    load = outcomes[name].result()

    print(f"{name}: {dict(load.verdicts)}")
    assert load.verdicts["cut"] and load.verdicts["whole"]


def test_a_controller_that_is_killed_in_mid_drain_fails_no_request(site):
    # These outlast the controller's restart, so a successor that skipped the rest of the drain would cut them.
    with under_load(site, model(), max_tokens=6, seconds_per_token=1) as load:
        site.apply(model("v2"))
        site.until(lambda: len(site.in_traffic()) == 1, "a pod to leave traffic")
        site.stop_controller(kill=True)
        assert len(site.uids()) == 2 and site.record().groups[1].draining
        site.start_controller()

    print(f"killed controller: {dict(load.verdicts)}")
    assert not load.failures and load.answers[-1].model == "v2"
