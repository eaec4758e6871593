"""Requests through the real gateway while pods change."""

import pytest

from kthena.k8s.kinds import POD
from tests.e2e.real_site import GATEWAY, engine
from tests.support.load import Load
from tests.support.specs import plugin, role, serving

pytestmark = pytest.mark.usefixtures("kthena_image")
ROUTE = plugin("gateway-route", gateways=[{"name": "gw"}])


def answered_by(load, version, count=20):
    return sum(answer.model == version for answer in load.answers) >= count


@pytest.mark.parametrize("strategy", ["availability", "resourceUtil"])
def test_a_staged_rollout_fails_no_request(site, strategy):
    def version(name):
        return serving(role(pod=engine(name)), replicas=3, plugins=[ROUTE, stages])

    stages = plugin("progressive-rollout", strategy=strategy)
    site.apply(GATEWAY)
    site.up(version("v1"))
    before = site.uids()

    with Load(site.chat_url()) as load:
        site.until(lambda: answered_by(load, "v1"), "answers from v1")
        site.apply(version("v2"))
        site.condition("RolledOut", True, "Complete")
        site.until(lambda: not before.items() & site.uids().items(), "the old pods to be gone")
        sent = load.sent
        site.until(lambda: load.sent > sent + 60, "three more seconds of load")

    print(f"{strategy}: {dict(load.verdicts)}")
    assert not load.failures
    assert {answer.model for answer in load.answers[-20:]} == {"v2"}


def test_the_same_load_sees_a_pod_that_is_killed(site):
    """The control: with no failure seen here, the zero above would mean nothing."""
    site.apply(GATEWAY)
    site.up(serving(role(pod=engine("v1")), plugins=[ROUTE]))

    with Load(site.chat_url(), max_tokens=100) as load:
        site.until(lambda: answered_by(load, "v1", 1), "a first answer")
        site.delete(POD, "llm-0-server-0-0", gracePeriodSeconds=1)
        site.until(lambda: load.verdicts["cut"] and load.verdicts["refused"], "cut and refused requests")
        whole = load.verdicts["whole"]
        site.until(lambda: load.verdicts["whole"] > whole + 20, "the new pod's answers")

    assert load.verdicts.keys() == {"whole", "cut", "refused"}
