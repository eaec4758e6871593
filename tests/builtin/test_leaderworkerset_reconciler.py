"""The reconciler of LeaderWorkerSets, over an API server in memory."""

import asyncio
import threading
from unittest import mock

import pytest

from kthena import MODEL_SERVING, find_condition
from kthena.api import names
from kthena.client.client import ApiError
from kthena.controller import translated, translation
from kthena.controller.manager import Manager, Options
from kthena.k8s.objects import clone, controller_uid, merge_patch
from kthena.plugins.registry import Registry
from kthena.plugins.translation import Translation
from kthena.plugins.translator import manifest, translators
from kthena.state.objects import view_object
from tests.builtin.test_leaderworkerset_live import as_upstream_makes_it, limited
from tests.simulation.cluster import KEY, LaggingCaches, Server
from tests.support.specs import serving

(TRANSLATOR,) = translators(Registry(), ["leaderworkerset"])
KIND = TRANSLATOR.kind
DELETING = {"deletionTimestamp": "2027-01-01T00:00:00Z"}


class Bench(Server):
    """It is the client too."""

    def __init__(self, source=None):
        super().__init__()
        self.put(KIND, merge_patch(source or limited(), {"metadata": {"generation": 1}}))
        self.restart()

    def restart(self):
        self.caches, self.recorder = LaggingCaches(self), mock.Mock()
        self.reconciler = translation.TranslationReconciler(self, self.caches, TRANSLATOR, self.recorder)

    def step(self, cached_source=None):
        self.caches.deliver()
        self.reconciler._stores[None].replace([view_object(cached_source or self.source)], self.version)
        return asyncio.run(self.reconciler._reconcile(KEY))

    def edit(self, kind, **patch):
        return self.put(kind, merge_patch(self.objects[kind]["llm"], patch))

    @property
    def source(self):
        return clone(self.objects[KIND]["llm"])

    @property
    def serving(self):
        return clone(self.objects[MODEL_SERVING]["llm"])

    def clock(self):
        return self.now

    async def get(self, kind, namespace, name):
        return clone(self.objects[kind].get(name))

    async def list(self, kind, namespace):
        return [*self.objects[kind].values()]

    async def update(self, kind, namespace, body, prune):
        return self.put(kind, merge_patch(body, {"metadata": {"generation": 1}}))

    create = update

    async def patch(self, kind, namespace, name, patch, subresource):
        return self.edit(kind, **patch)


@pytest.mark.parametrize("has_upstreams_pods", [False, True])
def test_a_translated_modelserving_with_no_controller_is_adopted_as_it_is(has_upstreams_pods):
    bench, other = Bench(), {"apiVersion": "v1", "kind": "ConfigMap", "name": "app", "uid": "app"}
    if has_upstreams_pods:
        bench.put(MODEL_SERVING, as_upstream_makes_it(bench.source))
    bench.step()
    before = bench.edit(MODEL_SERVING, metadata={"ownerReferences": [other]})
    bench.edit(KIND, metadata={"uid": "restored"})
    bench.caches.deliver()
    assert asyncio.run(bench.reconciler.preview())[0].endswith("would adopt its ModelServing")

    bench.step()

    after = bench.serving
    assert controller_uid(after) == "restored" and other in after["metadata"]["ownerReferences"]
    assert (after["spec"], after["metadata"]["uid"]) == (before["spec"], before["metadata"]["uid"])


def test_a_translation_with_no_labels_or_annotations_is_marked_too():
    made = translated.wanted_serving(Bench().source, Translation(spec={}), None)
    assert names.TRANSLATED_KEYS in made["metadata"]["annotations"]


@pytest.mark.parametrize("change", [DELETING, {"uid": "another"}, None])
def test_a_source_that_only_the_cache_takes_for_alive_adopts_nothing(change):
    bench = Bench()
    bench.step()
    cached, before = bench.source, bench.edit(MODEL_SERVING, metadata={"ownerReferences": None})
    bench.edit(KIND, metadata=change) if change else bench.remove(KIND, "llm")

    assert bench.step(cached).failed and bench.serving == before


@pytest.mark.parametrize("case", ["written", "converted", "controlled", "terminating"])
def test_no_other_modelserving_is_adopted(case):
    bench = Bench()
    bench.step()
    others = {
        "written": serving(),
        "converted": manifest(bench.source, TRANSLATOR.translate(bench.source)),
        "controlled": merge_patch(bench.serving, {"metadata": {"ownerReferences": [{"uid": "x", "controller": True}]}}),
        "terminating": merge_patch(bench.serving, {"metadata": DELETING | {"ownerReferences": None}}),
    }
    before = bench.put(MODEL_SERVING, others[case])

    bench.step()

    assert bench.serving == before and find_condition(bench.source, "Translated")["reason"] == "NameTaken"


def test_a_refused_adoption_is_reported_and_tried_again():
    bench = Bench()
    bench.step()
    bench.edit(MODEL_SERVING, metadata={"ownerReferences": None}, status={"observedGeneration": 1, "replicas": 1})
    bench.update = mock.AsyncMock(side_effect=ApiError(403, "forbidden"))

    assert bench.step().failed and find_condition(bench.source, "Translated")["reason"] == "UpdateRefused"
    assert "replicas" not in bench.source["status"]


def test_an_unchanged_spec_is_parsed_once_after_a_restart_and_never_on_the_event_loop(monkeypatch):
    bench, parse, threads = Bench(), translated.parse, []
    monkeypatch.setattr(translated, "parse", lambda obj: threads.append(threading.current_thread()) or parse(obj))
    bench.step()
    bench.step()
    assert threads == []

    bench.restart()
    for _ in range(3):
        bench.step()

    assert len(threads) == 2 and threading.current_thread() not in threads


def test_a_status_that_someone_keeps_undoing_is_reported_once(monkeypatch):
    monkeypatch.setattr(translation, "log", log := mock.Mock())
    bench = Bench()
    bench.step()
    bench.edit(MODEL_SERVING, status={"observedGeneration": 1})

    for _ in range(15):
        bench.edit(KIND, status=None)
        bench.step()

    assert "status" not in bench.source and log.warning.call_count == 1
    assert [each.args[1:3] for each in bench.recorder.emit.call_args_list] == [("Warning", "RepeatedWrites")]


@pytest.mark.parametrize(("fields", "end"), [([f"x{index}" for index in range(500)], " more"), (["x" * 9000], "x")])
def test_notes_are_bounded_and_a_restart_does_not_repeat_their_event(fields, end):
    bench = Bench(limited(**dict.fromkeys(fields, 1)))
    bench.step()
    bench.edit(MODEL_SERVING, status={"observedGeneration": 1})
    bench.step()
    message = bench.recorder.emit.call_args.args[3]
    assert len(message) <= 4000 and message.endswith(end)

    bench.restart()
    bench.edit(MODEL_SERVING, status={"replicas": 1})
    bench.step()

    bench.recorder.emit.assert_not_called()


@pytest.mark.parametrize("code", [403, 404])
def test_a_list_that_keeps_failing_is_logged_and_told_to_each_source_and_leaves_the_controller_ready(code, monkeypatch):
    monkeypatch.setattr(translation, "_REMINDER_SECONDS", 0.01)
    monkeypatch.setattr(translation, "log", log := mock.Mock())
    bench, tries, tried = Bench(), [], asyncio.Event()
    bench.step()
    bench.put(MODEL_SERVING, serving(name="by-hand"))

    async def pages(kind, namespace, params):
        if kind == KIND:
            tries.append(kind)
            tried.set()
            raise ApiError(code, "no")
        yield {"items": await bench.list(kind, namespace), "metadata": {"resourceVersion": "1"}}

    async def watch(*_):
        yield await asyncio.Future()

    async def scenario():
        manager = Manager(mock.Mock(pages=pages, watch=watch), Registry(), Options(translators=[TRANSLATOR]), "system")
        (reconciler,) = manager.translations
        reconciler._recorder = recorder
        async with manager.watching(), asyncio.timeout(30):
            running = asyncio.create_task(reconciler.run())
            while len(tries) < 3 or (code == 403 and log.error.call_count < 2):
                await tried.wait()
                tried.clear()
            running.cancel()
            return manager.unready()

    recorder = mock.Mock()
    assert asyncio.run(scenario()) == []

    told = {(each.args[0]["kind"], each.args[0]["metadata"]["uid"], each.args[2]) for each in recorder.emit.mock_calls}
    if code == 403:
        assert told == {(KIND.kind, bench.source["metadata"]["uid"], "KindUnavailable")}
        assert "permission is missing" in recorder.emit.call_args.args[3]
    else:
        assert not told and not log.error.called
