"""Requests through the real gateway while EndpointSlices lag behind the pods, as they do on a busy cluster."""

import os
import signal
from contextlib import contextmanager

import pytest

from kthena import Label
from kthena.k8s.kinds import POD
from tests.e2e.real_site import GATEWAY, engine
from tests.support.load import Load
from tests.support.specs import plugin, role, serving

pytestmark = pytest.mark.usefixtures("kthena_image")


@contextmanager
def slices_frozen(site):
    manager = site.box.plane.processes["kube-controller-manager"].pid
    os.kill(manager, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(manager, signal.SIGCONT)


def test_a_pod_is_not_stopped_while_a_slice_still_lists_it(site):
    site.apply(GATEWAY)
    route = plugin("gateway-route", gateways=[{"name": "gw"}], drainSeconds=3)
    site.up(serving(role(pod=engine("v1")), replicas=2, plugins=[route]))

    with Load(site.chat_url(), seconds=60) as load:
        with slices_frozen(site):
            site.scale(1)
            site.until(lambda: load.sent > 120, "six seconds of load")
        site.until(lambda: len(site.uids()) == 1, "the pod to be gone")

    assert not load.failures


def test_a_revision_gets_no_request_before_its_service_has_an_endpoint(site):
    def version(name):
        route = plugin("gateway-route", gateways=[{"name": "gw"}], drainSeconds=3)
        stages = plugin("progressive-rollout", strategy="resourceUtil", stepPercent=50)
        return serving(role(pod=engine(name)), replicas=2, plugins=[route, stages])

    def new_pods():
        return [pod["metadata"] for pod in site.list(POD) if pod["metadata"]["uid"] not in old]

    site.apply(GATEWAY)
    site.up(version("v1"))
    old = set(site.uids().values())

    with Load(site.chat_url(), seconds=90) as load:
        site.apply(version("v2"))
        site.until(new_pods, "a pod of v2")
        with slices_frozen(site):
            site.until(lambda: any(Label.SERVING in pod["labels"] for pod in new_pods()), "v2 to serve")
            sent = load.sent
            site.until(lambda: load.sent > sent + 100, "five more seconds of load")
        site.until(lambda: not old & set(site.uids().values()), "the old pods to be gone")
        sent = load.sent
        site.until(lambda: load.sent > sent + 20, "another second of load")

    print(dict(load.verdicts))
    assert not load.failures
    assert load.answers[-1].model == "v2"
