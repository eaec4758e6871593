"""Faults between the controller and a real API server. After each, nothing healthy was replaced and it converges."""

import asyncio
import time

import pytest

from kthena import MODEL_SERVING, Label
from kthena.client import client
from kthena.client.credentials import Credentials
from kthena.controller import expectations
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD, Kind
from tests.support.in_process import run_controller
from tests.support.plugins import FLAGS
from tests.support.site import POD_GROUP, SERVICE, Site
from tests.support.specs import role, serving, template

pytestmark = pytest.mark.slow

NAMESPACE = Kind("v1", "Namespace", "namespaces", namespaced=False)
WRITES = ("POST", "PUT", "PATCH", "DELETE")


def version(image, name="llm"):
    return serving(role(workers=1, pod=template(image)), replicas=3, name=name)


def rolls_cleanly(site, image="app:v2", during=lambda: None):
    """Rolls `llm` within its budget, making each pod once, while `bystander` is left alone."""
    bystander, history = site.uids("bystander"), site.history()
    site.apply(version(image))
    during()
    site.available()
    assert set(site.images().values()) == {image} and site.uids("bystander") == bystander
    assert (history.fewest_ready(2), history.most_existing()) == (5, 6)
    assert list(history.created().values()) == [1] * 6


class TestThroughAProxy:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def no_shared_controller(cls, sandbox):
        sandbox.stop_controller()
        yield
        sandbox.start_controller(*FLAGS)

    @pytest.fixture
    def proxy(self, site, proxy, monkeypatch):
        """A controller in this process, so that its patience can be shortened, with two ModelServings up."""
        monkeypatch.setattr(client, "PAGE_SIZE", 4)
        monkeypatch.setattr(expectations, "PATIENCE_SECONDS", 0.5)
        run_controller(site, proxy.kubeconfig(), [site.namespace])
        site.apply(version("app:v1", "bystander"))
        site.up(version("app:v1"))
        site.available("bystander")
        return proxy

    def test_a_watch_cut_mid_line_resumes_without_a_list(self, site, proxy):
        lists = proxy.count("GET", "pods", limit="4")

        rolls_cleanly(site, during=lambda: proxy.spoil_watches("pods", "cut"))

        assert proxy.count("GET", "pods", watch="true") == 2 and proxy.count("GET", "pods", limit="4") == lists

    def test_410_leads_to_a_paged_list_even_when_a_page_expires(self, site, proxy):
        expiring = [410]
        proxy.decide = lambda seen: expiring.pop() if "continue" in seen.query and expiring else None
        assert proxy.spoil_watches("pods", "gone")

        rolls_cleanly(site)

        assert not expiring and sum("continue" in seen.query for seen in proxy.seen) >= 3

    def test_a_silent_watch_is_noticed_by_our_own_writes_not_showing(self, site, proxy):
        assert proxy.spoil_watches("pods", "silent") and proxy.spoil_watches("configmaps", "silent")

        rolls_cleanly(site)

    def test_a_silent_watch_is_opened_again_at_rest_too_with_no_warning(self, site, proxy, caplog):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(client, "WATCH_SILENCE_SECONDS", 1)
            cut = proxy.spoil_watches("modelservings", "cut")
            site.annotate("example.com/touched", "yes")
            site.until(lambda: set(proxy.watches("modelservings")) - set(cut), "a watch with the short limit")
            proxy.spoil_watches("modelservings", "silent")
        caplog.clear()

        rolls_cleanly(site)

        assert "watching" not in caplog.text

    def test_429_holds_every_request_back_for_as_long_as_it_asks(self, site, proxy):
        throttle = [429]
        proxy.decide = lambda seen: throttle.pop() if seen.method == "PUT" and throttle else None

        rolls_cleanly(site)

        (refused,) = (seen for seen in proxy.seen if seen.fault)
        later = [seen for seen in proxy.seen if seen.at > refused.at and "/events" not in seen.path]
        assert later[0].method == "PUT" and later[0].at - refused.at >= 0.99

    @pytest.mark.parametrize("fault", [500, "lose-reply"])
    def test_each_kind_of_write_fails_or_loses_its_reply_once(self, site, proxy, fault):
        spoiled = set()

        def decide(seen):
            key = seen.method, seen.path.partition(site.namespace)[2].split("/")[1]
            return fault if seen.method in WRITES and key not in spoiled and not spoiled.add(key) else None

        proxy.decide = lambda seen: decide(seen) if site.namespace in seen.path else None

        rolls_cleanly(site)

        assert {("POST", "pods"), ("DELETE", "pods"), ("PUT", "configmaps"), ("POST", "controllerrevisions")} < spoiled
        assert len(site.list(CONTROLLER_REVISION, {Label.NAME: "llm"})) == 2
        site.condition("Reconciled", True)


def test_a_rate_limit_spaces_the_requests_after_its_burst(site, proxy):
    async def ask():
        async with client.Client(Credentials(str(proxy.kubeconfig()))) as connection:
            connection.throttle.limit_rate(20, burst=2)
            started = time.monotonic()
            await asyncio.gather(*(connection.request("GET", "/version") for _ in range(8)))
            return started

    started = site.api.run(ask())

    assert len(proxy.seen) == 8 and proxy.seen[-1].at - started >= 6 / 20 - 0.01


def test_a_list_asks_one_page_ahead_and_drops_that_request_when_it_is_given_up(site, proxy, monkeypatch):
    monkeypatch.setattr(client, "PAGE_SIZE", 1)
    for name in "abc":
        site.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}})
    proxy.decide = lambda seen: "hang" if "continue" in seen.query else None

    async def read_one_page():
        async with client.Client(Credentials(str(proxy.kubeconfig()))) as connection:
            pages = connection.pages(CONFIG_MAP, site.namespace)
            first = await anext(pages)
            # It blocks the loop, as a reader of the page would.
            site.until(lambda: len(proxy.seen) == 2, "the request for the second page")
            (ahead,) = asyncio.all_tasks() - {asyncio.current_task()}
            await pages.aclose()
            await asyncio.wait([ahead], timeout=30)
            return first, ahead.cancelled()

    first, is_dropped = asyncio.run(read_one_page())

    assert [(each["kind"], each["metadata"]["name"]) for each in first["items"]] == [("ConfigMap", "a")]
    assert len(proxy.seen) == 2 and is_dropped


def test_a_namespace_that_is_being_deleted_is_not_fought(site):
    doomed = Site(site.box)
    doomed.up(version("app:v1"))
    site.up(version("app:v1"))
    before = site.uids()

    site.api.delete(NAMESPACE, doomed.namespace)
    doomed.delete(POD, "llm-0-server-0-0")

    assert "being terminated" in doomed.condition("Reconciled", False, "CreateRefused")["message"]
    site.until(lambda: not doomed.list(POD) and not doomed.list(MODEL_SERVING), "the namespace to be emptied")
    assert site.uids() == before and sum(each["responseStatus"]["code"] == 403 for each in doomed.requests()) < 60


@pytest.mark.parametrize("policy", ["Foreground", "Orphan"])
def test_a_model_serving_that_is_being_deleted_gets_no_new_child(site, policy):
    site.up(version("app:v1"))
    before, history = site.uids(), site.history()

    site.delete(MODEL_SERVING, "llm", propagationPolicy=policy)

    site.until(lambda: site.get() is None, "the ModelServing to go")
    site.up(version("app:v1", "later"))
    assert not [name for name in history.created() if name.startswith("llm")]
    if policy == "Orphan":
        assert site.uids() == before and not any("deletionTimestamp" in pod["metadata"] for pod in site.pods().values())
    else:
        kinds = (POD, SERVICE, POD_GROUP, CONFIG_MAP, CONTROLLER_REVISION)
        site.until(lambda: not any(site.list(kind, {Label.NAME: "llm"}) for kind in kinds), "its children to go")


@pytest.mark.last
def test_the_api_server_is_killed_in_mid_rollout_and_comes_back(site):
    site.up(version("app:v1", "bystander"))
    site.up(version("app:v1"))
    bystander, plane, controller = site.uids("bystander"), site.box.plane, site.box.controller
    site.apply(serving(role(workers=1, pod=template("app:v2", behaviour="manual")), replicas=3))
    site.bound("llm-2-server-0-1")
    site.until(lambda: list(site.images().values()).count("app:v2") == 2, "the first group to be replaced")
    before, logged = site.uids(), len(controller.output())

    plane.processes["kube-apiserver"].stop(kill=True)
    site.until(lambda: controller.output()[logged:].count("watching pods") >= 3, "the controller to keep trying")
    plane.start_api_server()

    site.settled()
    assert site.uids() == before
    site.apply(version("app:v1"))
    site.box.wait_until_available("llm", site.namespace, timeout=90)
    assert len(site.uids().items() & before.items()) == 4 and site.uids("bystander") == bystander
    assert controller.exit_code is None
