"""`kthena.testing`, as a plugin's author uses it."""

import asyncio
import itertools
import json

import pytest
from pydantic import field_validator

from kthena import (
    DEPLOYMENT,
    Check,
    Condition,
    Event,
    InvalidSpecError,
    Kind,
    Label,
    Plugin,
    container,
    hookimpl,
    set_env,
)
from kthena.testing import Rejected, check_contract, render
from tests.support.plugins import CONFIG_MAP, Mirror, Stamp
from tests.support.specs import plugin, role, serving

MINE = serving(role(workers=1), replicas=2, plugins=[plugin("mine")])
ticks = itertools.count()


def implementing(hook, function, **attributes):
    return {"mine": type("Mine", (Plugin,), {hook: hookimpl(function), "__module__": __name__, **attributes})}


def editing(edit):
    def on_pod_create(self, pod):
        edit(pod)

    return implementing("on_pod_create", on_pod_create)


def test_a_manifest_is_a_dict_a_text_or_a_path(tmp_path):
    manifest = serving(plugins=[plugin("stamp", value="x")])
    text = json.dumps(manifest, indent=1)
    (path := tmp_path / "llm.yaml").write_text(text)

    results = [check_contract(each, {"stamp": Stamp}).objects for each in (manifest, text, path, str(path))]

    assert all(objects == results[0] for objects in results)
    assert {"name": "STAMP", "value": "x"} in container(results[0][-1])["env"]


def test_a_refusal_is_the_message_that_a_user_would_see():
    with pytest.raises(Rejected, match=r"spec.plugins\[0\].config.valeu: unknown field; did you mean 'value'"):
        render(serving(plugins=[plugin("stamp", valeu="x")]), {"stamp": Stamp})
    with pytest.raises(Rejected, match="plugin 'mine' failed in on_pod_create: KeyError: 'nope'"):
        render(MINE, editing(lambda pod: pod["nope"]))
    with pytest.raises(Rejected, match="holds 2 ModelServings"):
        render(f"{json.dumps(serving())}\n---\n{json.dumps(serving(name='other'))}")
    with pytest.raises(AssertionError, match="no Pod 'llm-9' was rendered, only: llm-0-server-0-0"):
        render(serving()).get("Pod", "llm-9")


def parse_nothing():
    return json.loads("")


def crash(self):
    return parse_nothing()


async def crash_later(self):
    return parse_nothing()


class BadValidator(Plugin):
    word: str

    @field_validator("word")
    @classmethod
    def _read(cls, word):
        return {}[word]


def place(function, offset):
    return f"  at {__file__}:{function.__code__.co_firstlineno + offset}, in {function.__name__}"


@pytest.mark.parametrize(
    "hook", ["expand_chain", "validate_spec", "on_pod_create", "status_conditions", "on_pod_ready"]
)
def test_an_exception_shows_the_plugins_own_line_and_not_a_librarys(hook):
    plugins = implementing(hook, crash_later if hook == "on_pod_ready" else crash)

    with pytest.raises(Rejected, match=f"plugin 'mine' failed in {hook}: JSONDecodeError") as caught:
        render(MINE, plugins).run_ready_hooks("llm-0-server-0-0")

    assert [line for line in str(caught.value).splitlines() if line.startswith("  at ")] == [place(parse_nothing, 1)]
    assert isinstance(caught.value.__cause__, json.JSONDecodeError)


def test_so_does_one_in_a_config_validator_but_not_a_refusal_of_the_spec():
    def refuse(self):
        raise InvalidSpecError("too few GPUs")

    with pytest.raises(Rejected, match="failed to read it: KeyError") as caught:
        render(serving(plugins=[plugin("bad", word="x")]), {"bad": BadValidator})
    assert str(caught.value).endswith(place(BadValidator._read, 3))

    with pytest.raises(Rejected, match=r"too few GPUs$"):
        render(MINE, implementing("validate_spec", refuse))


class Sidecar(Plugin):
    writes = (DEPLOYMENT,)

    @hookimpl
    def serving_companions(self):
        return [{"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "cache"}, "spec": {"replicas": 1}}]

    @hookimpl
    def status_conditions(self, ctx):
        is_up = "status" in (ctx.cluster.get(DEPLOYMENT, "cache") or {})
        yield Condition("CacheReady", is_up, "Seen", " ".join(group.name for group in ctx.groups if group.available))


@pytest.mark.parametrize(
    ("ready", "available", "cache"),
    [
        (False, "", "False"),
        (["llm-1-server-0-0", "llm-0-server-0-1"], "", "False"),
        (["llm-1-server-0-0", "llm-1-server-0-1", "cache"], "llm-1", "True"),
        (True, "llm-0 llm-1", "True"),
    ],
)
def test_a_test_says_what_has_come_up_and_no_deadline_passes(ready, available, cache):
    rendered = check_contract(MINE, {"mine": Sidecar}, ready=ready)

    seen = rendered.condition("CacheReady")
    assert len(rendered.pods) == 4 and rendered.status["availableReplicas"] == len(available.split())
    assert (seen["status"], seen["message"]) == (cache, available)
    assert rendered.condition("Reconciling")["status"] == str(ready is not True)


def test_a_pod_that_is_held_back_does_not_exist_before_the_others_are_ready():
    chain = [plugin("start-order", after={"router": ["server"]})]
    manifest = serving(role("server"), role("router"), plugins=chain)

    assert [pod["metadata"]["name"] for pod in render(manifest, ready=False).pods] == ["llm-0-server-0-0"]
    assert len(render(manifest, ready="llm-0-server-0-0").pods) == 2
    with pytest.raises(AssertionError, match="'llm-0-router-0-0' cannot be ready, since it was not created"):
        render(manifest, ready=["llm-0-router-0-0"])


def test_hooks_see_the_given_objects_and_not_the_absent_kinds():
    source = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "source"}, "data": {"reason": "Given"}}
    pod_group = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")

    rendered = render(serving(plugins=[plugin("mirror")]), {"mirror": Mirror}, objects=[source], absent=[pod_group])

    assert rendered.condition("Mirrored")["reason"] == "Given"
    assert rendered.condition("Other") is None
    assert rendered.of_kind("PodGroup") == [] != render(serving()).of_kind("PodGroup")


def numbered_companion(self):
    return [{"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": f"map-{next(ticks)}"}}]


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        (
            editing(lambda pod: set_env(container(pod), "N", str(next(ticks)))),
            r"Pod llm-0-server-0-0 spec.containers\[0\].env\[3\].value was '\d+', then '\d+'",
        ),
        (implementing("revision_hash", lambda self: f"r{next(ticks)}"), r"ControllerRevision llm-r\d+ was made in"),
        (implementing("deletion_cost", lambda self: next(ticks)), r"the deletion cost of llm-0 was \d+, then \d+"),
        (implementing("group_companions", numbered_companion, writes=(CONFIG_MAP,)), r"ConfigMap map-\d+ was made"),
    ],
)
def test_the_contract_catches_a_plugin_that_is_not_deterministic(plugins, message):
    render(MINE, plugins)
    with pytest.raises(AssertionError, match=f"not deterministic: {message}"):
        check_contract(MINE, plugins)


@pytest.mark.parametrize(
    ("edit", "what"),
    [
        (lambda pod: pod["metadata"].update(name="other"), "name"),
        (lambda pod: pod["metadata"].update(namespace="other"), "namespace"),
        (lambda pod: pod["metadata"]["ownerReferences"].clear(), "ownerReferences"),
        (lambda pod: pod["metadata"]["labels"].pop(Label.ROLE), Label.ROLE),
        (lambda pod: pod["metadata"]["labels"].update({Label.ENTRY: "true"}), Label.ENTRY),
    ],
)
def test_the_contract_catches_a_change_of_identity(edit, what):
    with pytest.raises(AssertionError, match=f"plugin 'mine' failed in on_pod_create: changed the pod's {what},"):
        check_contract(MINE, editing(edit))


def engine(**fields):
    return lambda pod: container(pod).update(fields)


def spec(**fields):
    return lambda pod: pod["spec"].update(fields)


def metadata(kind, pairs):
    return lambda pod: pod["metadata"][kind].update(pairs)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (spec(nodeSelecter={}), "spec.nodeSelecter: unknown field; did you mean 'nodeSelector'"),
        (spec(volumes=[{"name": "a"}, {"name": "a"}]), "the volume name 'a' is used twice"),
        (spec(volumes=[{"name": "model_cache"}]), "the volume name 'model_cache' is not"),
        (spec(initContainers=[{"name": "main", "image": "x"}]), "the container name 'main' is used twice"),
        (spec(initContainers=[{"name": "fetch"}]), "container 'fetch' has no image"),
        (engine(env=[{"name": "N", "value": 1}]), "value: must be a string"),
        (
            engine(env=[{"name": "N", "value": "1", "valueFrom": {"fieldRef": {"fieldPath": "x"}}}]),
            "both a value and a valueFrom",
        ),
        (engine(volumeMounts=[{"name": "a", "mountPath": "/a"}]), "mounts the undefined volume 'a'"),
        (engine(volumeMounts=[{"name": "a", "mountPath": "/a"}] * 2), "has two mounts at '/a'"),
        (engine(resources={"requests": {"nvidia.com/gpu": 1}}), "requests nvidia.com/gpu without an equal limit"),
        (engine(resources={"requests": {"cpu": 2}, "limits": {"cpu": "1500m"}}), "requests more cpu than its limit"),
        (spec(volumes=[{"name": "a", "emptyDir": {"sizeLimit": "8GB"}}]), "'8GB' is not a quantity"),
        (metadata("labels", {"model": "org/model"}), "'org/model' is not a label value"),
        (metadata("labels", {"a/b/c": "x"}), "'a/b/c' is not a valid key"),
    ],
)
def test_the_contract_catches_an_invalid_pod(edit, message):
    with pytest.raises(AssertionError, match=f"invalid pod llm-0-server-0-0: .*{message}"):
        check_contract(MINE, editing(edit))


@pytest.mark.parametrize("kind", ["labels", "annotations"])
def test_the_contract_catches_metadata_that_is_not_text(kind):
    with pytest.raises(AssertionError, match=f"gave pod {kind} that are not all strings"):
        check_contract(MINE, editing(metadata(kind, {"count": 1})))


def test_the_contract_accepts_what_the_server_does():
    resources = {"requests": {"cpu": 1, "nvidia.com/gpu": "2"}, "limits": {"nvidia.com/gpu": 2}}
    for edit in (engine(resources=resources, env=None), metadata("annotations", {"Example.com/Key": "any / text"})):
        assert len(check_contract(MINE, editing(edit)).pods) == 4


def test_the_contract_does_not_pass_on_no_pods():
    with pytest.raises(AssertionError, match="makes no pod"):
        check_contract(serving(replicas=0))


def test_ready_hooks_run_only_when_asked_in_order_and_in_scope():
    calls = []

    class Note(Plugin):
        word: str

        @hookimpl
        async def on_pod_ready(self, pod, ctx):
            if self.word == "fail":
                raise ConnectionError("no")
            calls.append((self.word, pod["status"]["podIP"], ctx.worker_index))

    chain = [
        plugin("note", word="first"),
        plugin("note", {"target": "Worker"}, word="fail"),
        plugin("note", word="last"),
    ]
    rendered = render(serving(role(workers=1), plugins=chain), {"note": Note})
    assert calls == []

    rendered.run_ready_hooks("llm-0-server-0-0", ip="127.0.0.1")
    with pytest.raises(Rejected, match="plugin 'note' failed in on_pod_ready: ConnectionError: no"):
        rendered.run_ready_hooks("llm-0-server-0-1", ip="::1")

    assert calls == [("first", "127.0.0.1", 0), ("last", "127.0.0.1", 0), ("first", "::1", 1)]


@pytest.mark.parametrize("moment", ["ready", "drain", "removed"])
def test_a_hook_is_run_on_a_pod_or_its_name_and_a_started_pod_has_an_address(moment):
    seen = []

    def note(self, pod):
        seen.append((pod["metadata"]["name"], pod["status"].get("podIP"), pod["metadata"]["labels"].get("mine")))
        assert pod["metadata"]["uid"]

    plugins = implementing(f"on_pod_{moment}", note)
    rendered = render(MINE, plugins, ready=["llm-0-server-0-0", "llm-0-server-0-1"])
    run, worker = getattr(rendered, f"run_{moment}_hooks"), rendered.pods[1]
    worker["metadata"]["labels"]["mine"] = "edited"

    run("llm-0-server-0-0")
    run(worker)
    run(worker, ip="::1")
    run("llm-1-server-0-0")

    assert seen[:3] == [
        ("llm-0-server-0-0", "127.0.0.1", None),
        ("llm-0-server-0-1", "127.0.0.1", "edited"),
        ("llm-0-server-0-1", "::1", "edited"),
    ]
    assert not seen[3][1] and "status" not in worker


def test_pure_hooks_see_the_pods_addresses_too():
    def count_addresses(self, pods):
        return sum("podIP" in pod.get("status", {}) for pod in pods)

    rendered = render(MINE, implementing("deletion_cost", count_addresses), ready=["llm-1-server-0-1"])

    assert rendered.deletion_costs() == {"llm-0": 0, "llm-1": 1}


def test_drain_hooks_get_a_pod_that_is_out_of_traffic_in_order_and_within_their_limit():
    calls = []

    class Note(Plugin):
        routes_traffic = True

        word: str

        def drain_limit(self):
            return 1000

        @hookimpl
        def on_pod_ready(self): ...

        @hookimpl
        async def on_pod_drain(self, pod, ctx):
            assert Label.SERVING not in pod["metadata"]["labels"]
            assert not any(key.endswith("ready-hooks-done") for key in pod["metadata"]["annotations"])
            calls.append((self.word, pod["status"]["podIP"], ctx.worker_index))
            if self.word == "hang":
                await asyncio.Event().wait()

    chain = [plugin("note", word="first"), plugin("note", {"target": "Worker"}, word="hang")]
    rendered = render(
        serving(role(workers=1), plugins=chain), {"note": Note}, settings={"note": {"maxDrainSeconds": 0.1}}
    )

    rendered.run_drain_hooks("llm-0-server-0-0", ip="127.0.0.1")
    with pytest.raises(Rejected, match=r"'note' failed in on_pod_drain: .* within 0\.1 s"):
        rendered.run_drain_hooks("llm-0-server-0-1", ip="::1")

    assert calls == [("first", "127.0.0.1", 0), ("first", "::1", 1), ("hang", "::1", 1)]


def test_listeners_get_what_the_controller_gives_them():
    heard = []

    class Listen(Plugin):
        @hookimpl
        def on_pod_removed(self, pod, ctx):
            heard.append((sorted(pod["metadata"]), pod["spec"], pod["status"], type(ctx).__name__))

        @hookimpl
        async def on_event(self, event, ctx):
            raise ValueError(f"{event.reason} of {ctx.model_serving.name}")

    rendered = render(serving(role(workers=1), plugins=[plugin("listen", {"target": "Entry"})]), {"listen": Listen})

    for pod in rendered.pods:
        rendered.run_removed_hooks(pod["metadata"]["name"], ip="127.0.0.1", node="a")
    assert heard == [(["labels", "name", "namespace", "uid"], {"nodeName": "a"}, {"podIP": "127.0.0.1"}, "Context")]
    with pytest.raises(Rejected, match="'listen' failed in on_event: ValueError: PodLost of llm"):
        rendered.run_event_hooks(Event("Warning", "PodLost", ""))


def test_deletion_costs_see_where_the_pods_are():
    rendered = render(
        MINE, implementing("deletion_cost", lambda self, pods: sum("nodeName" in p["spec"] for p in pods))
    )

    assert rendered.deletion_costs({"llm-1-server-0-0": "a", "llm-1-server-0-1": "b"}) == {"llm-0": 0, "llm-1": 2}
    assert rendered.deletion_costs() == {"llm-0": 0, "llm-1": 0}
    with pytest.raises(AssertionError, match="no Pod 'typo'"):
        rendered.deletion_costs({"typo": "a"})


def test_rollout_checks_get_the_revision_and_must_return_a_check():
    rendered = render(MINE, implementing("check_rollout", lambda self, revision: Check(False, revision)))
    assert rendered.run_rollout_checks() == [Check(False, rendered.status["updateRevision"])]

    with pytest.raises(Rejected, match="returned bool, not a Check"):
        render(MINE, implementing("check_rollout", lambda self: True)).run_rollout_checks()
