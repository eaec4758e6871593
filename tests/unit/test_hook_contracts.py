"""How a chain calls its plugins, and whom it blames."""

import itertools
from types import SimpleNamespace
from typing import Any

import pytest

from kthena import Check, Gang, Kind, Label, Picker, Plugin, PluginEntry, Problem, Route, Step, hookimpl
from kthena.api.problems import UserError
from kthena.offline.diff import impact
from kthena.plugins import checks, instance
from kthena.plugins.chain_builder import ChainBuilder
from kthena.plugins.class_checks import HOOKS, IO_HOOKS
from kthena.plugins.registry import Registry
from kthena.testing import Rejected, render
from tests.support.specs import BY_ROLE, plugin, role, serving, template

CONFIG_MAP = Kind("v1", "ConfigMap", "configmaps")
NODE = Kind("v1", "Node", "nodes", namespaced=False)
# test_stand_ins.py and test_translators.py try these.
NOT_IN_A_DIFF = {"abandon_after", "translate", "translate_status", "translate_references"}


def note(pod, text):
    annotations = pod["metadata"]["annotations"]
    annotations["trail"] = annotations.get("trail", "") + text


class Mark(Plugin):
    text: str
    cost: Any = None

    @hookimpl
    def on_pod_create(self, pod):
        note(pod, self.text)

    @hookimpl
    def podgroup_strategy(self):
        return Gang(pod_labels={"gang": self.text}) if self.text.isupper() else None

    @hookimpl
    def revision_hash(self):
        return self.text.lower() if self.text.isupper() else None

    @hookimpl
    def deletion_cost(self):
        return self.cost


class Around(Plugin):
    @hookimpl(wrapper=True)
    def on_pod_create(self, pod):
        note(pod, "(")
        yield
        note(pod, ")")

    @hookimpl(wrapper=True)
    def revision_hash(self):
        return f"around-{(yield)}"

    @hookimpl(wrapper=True)
    def deletion_cost(self):
        return [-cost for cost in (yield)]


CLASSES = {"mark": Mark, "around": Around}


def mark(text, scope=None, **config):
    return plugin("mark", scope, text=text, **config)


def trails(*chain):
    pods = render(serving(role("a", workers=1), role("b"), plugins=list(chain)), CLASSES).pods
    return [pod["metadata"]["annotations"].get("trail") for pod in pods]


def test_plugins_run_in_the_order_listed_and_twice_when_listed_twice():
    assert trails(mark("x"), mark("y"), mark("x"), mark("x")) == ["xyxx"] * 3


def test_scope_picks_roles_and_kinds_of_pod():
    chain = [mark("a", {"roles": ["a"]}), mark("e", {"target": "Entry"}), mark("w", {"target": "Worker"})]
    assert trails(*chain, mark("-", {"roles": ["b"], "target": "Worker"})) == ["ae", "aw", "e"]


def test_a_wrapper_goes_around_the_others_within_its_scope():
    assert trails(mark("x"), plugin("around", {"roles": ["a"]}), mark("y")) == ["(xy)", "(xy)", "xy"]


def test_the_first_answer_wins_and_the_defaults_come_last():
    rendered = render(serving(plugins=[mark("x"), mark("A"), mark("B"), plugin("around")]), CLASSES)
    labels = rendered.pods[0]["metadata"]["labels"]
    assert (labels["gang"], labels[Label.REVISION], rendered.of_kind("PodGroup")) == ("A", "around-a", [])


def test_deletion_costs_are_summed():
    builder = ChainBuilder(Registry(CLASSES, defaults=[]))
    entries = [mark("x", cost=5), mark("x", cost=5), mark("y"), mark("z", {"roles": ["other"]}, cost=100)]
    pods = [{"metadata": {"labels": {Label.ROLE: "server"}}}]

    for extra, total in (([], 10), ([plugin("around")], -10)):
        chain = builder.chain([builder.instance(PluginEntry(**entry)) for entry in entries + extra])
        assert chain.deletion_cost(pods, None) == total


def implementing(hook, function):
    return type("Odd", (Plugin,), {"__module__": __name__, "writes": (CONFIG_MAP, NODE), hook: hookimpl(function)})


class Asker(Plugin):
    """Sets off the hooks that run only on another plugin's account."""

    writes = (CONFIG_MAP,)
    routes_traffic = True

    @hookimpl
    def serving_companions(self, ctx):
        ctx.routes(), ctx.picker()
        return companion(name="asker")


def failure(hook, function):
    """What a user is told when two groups of two replicas come up, and become one of one on another image."""
    chain, strategy = [plugin("odd"), plugin("asker")], {"rolloutStrategy": BY_ROLE} if hook == "pace_roles" else {}
    pods = {n: template("v1" if hook == "pin_replica" else f"v{n}") for n in (2, 1)}
    manifests = [serving(role("a", n, pod=pod), plugins=chain, replicas=n, **strategy) for n, pod in pods.items()]
    with pytest.raises(UserError) as caught:
        impact(*manifests, Registry({"odd": implementing(hook, function), "asker": Asker}), [], [])
    return str(caught.value)


@pytest.mark.parametrize("hook", sorted(HOOKS.keys() - IO_HOOKS - NOT_IN_A_DIFF))
def test_a_crash_or_a_wrong_type_names_plugin_hook_and_cause(hook):
    assert f"plugin 'odd' failed in {hook}: KeyError: 'gpu'" in failure(hook, lambda self: {}["gpu"])
    wrong = "gave 1j seconds" if hook == "update_in_place" else "returned complex, not "
    assert f"plugin 'odd' failed in {hook}: {wrong}" in failure(hook, lambda self: 1j)


def companion(kind="ConfigMap", **metadata):
    return [{"apiVersion": "v1", "kind": kind, "metadata": {"name": "a"} | metadata}]


@pytest.mark.parametrize(
    ("hook", "result", "cause"),
    [
        ("deletion_cost", True, "returned bool, not an int or None"),
        ("revision_hash", "Not/a-label", "which is not 1 to 50 of a-z"),
        ("validate_spec", ["text"], "returned a list with str in it, not only Problem"),
        ("validate_spec", [Problem(("spec", 0), "bad")], "a Problem whose path or message is not a str"),
        ("expand_chain", [PluginEntry(name="odd", config=object())], "Unable to serialize"),
        ("podgroup_strategy", Gang(pod_labels={"size": 2}), "pod labels that are not all strings"),
        ("podgroup_strategy", Gang(pod_labels={Label.ROLE: "x"}), "which only the controller may set"),
        ("serving_companions", companion()[0], "returned dict, not a list"),
        ("serving_companions", [companion()[0] | {"metadata": "a"}], "has no valid metadata.name"),
        ("serving_companions", companion("Secret"), "a kind that is not in its `writes`"),
        ("group_companions", companion(namespace="other"), "outside the ModelServing's namespace"),
        ("role_companions", companion("Node"), "needs allowClusterScoped"),
        ("describe_route", Route(port="80"), "gave the port '80'"),
        ("describe_route", Route(backends="pool"), "backends that are not a collection of str"),
        ("describe_picker", Picker(port=0), "gave the port 0"),
        ("describe_picker", Picker(port=1, kinds=["Pool"]), "kinds that are not a collection of Kind"),
        ("describe_picker", Picker(port=1, backends=["pool"]), "not a mapping from revisions to names"),
        ("steer_rollout", Step(counts=[1]), "counts that are not a mapping"),
        ("steer_rollout", Step(deadline="soon"), "deadline that is not a number"),
    ],
)
def test_a_result_that_breaks_the_contract_is_explained(hook, result, cause):
    message = failure(hook, lambda self: result)
    assert f"plugin 'odd' failed in {hook}: " in message and cause in message


def test_a_verdict_must_be_a_check():
    assert checks.check(Check(False, 503)) == Check(False, "503")
    for wrong in (True, Check("yes")):
        with pytest.raises(checks.ContractError, match="not a Check"):
            checks.check(wrong)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda pod: pod["metadata"].update(name="other"), "changed the pod's name"),
        (lambda pod: pod["metadata"]["ownerReferences"].clear(), "changed the pod's ownerReferences"),
        (lambda pod: pod["metadata"]["labels"].pop(Label.ROLE), f"changed the pod's {Label.ROLE}"),
        (lambda pod: pod.update(kind="Job"), "changed the pod's kind"),
        (lambda pod: pod["metadata"]["labels"].update(gpus=8), "pod labels that are not all strings"),
        (lambda pod: pod["metadata"].update(annotations=None), "pod annotations that are not all strings"),
        (lambda pod: pod["spec"].update(containers=[]), "left the pod with no containers"),
        (lambda pod: pod["spec"].update(initContainers={"name": "a"}), "spec.initContainers as something other"),
        (lambda pod: pod["spec"].update(tolerations={1}), "not JSON serializable"),
    ],
)
def test_a_pod_that_a_hook_spoils_is_blamed_on_that_hook(edit, cause):
    def spoil(self, pod):
        edit(pod)

    with pytest.raises(Rejected, match=f"plugin 'odd' failed in on_pod_create: .*{cause}"):
        render(
            serving(plugins=[plugin("around"), plugin("odd"), mark("x")]),
            {"odd": implementing("on_pod_create", spoil), **CLASSES},
        )


def test_a_hook_that_edits_the_templates_it_is_shown_changes_no_pod_and_no_revision():
    def meddle(self, ctx):
        for each in (ctx.role.entry_template, ctx.role.worker_template):
            each.metadata.labels["meddled"] = each.metadata.annotations["meddled"] = "yes"
            each.spec["containers"][0]["image"] = "meddled"

    manifest = serving(role(workers=1), replicas=2, plugins=[plugin("odd")])

    rendered = render(manifest, {"odd": implementing("on_pod_create", meddle)})

    assert len(rendered.pods) == 4 and "meddled" not in str(rendered.objects)


def test_a_slow_pure_hook_is_logged_by_name(caplog, monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(instance, "time", clock)
    delays = itertools.chain([2.0], itertools.repeat(0.001))

    def dawdle(self):
        clock.now += next(delays)

    render(
        serving(plugins=[plugin("around"), plugin("odd")]), {"odd": implementing("on_pod_create", dawdle), **CLASSES}
    )
    assert caplog.messages == ["plugin 'odd' took 2.00 s in on_pod_create, and held up its namespace"]


def test_what_follows_an_expander_with_a_bad_config_is_not_judged_as_a_whole_entry():
    with pytest.raises(Rejected) as caught:
        render(
            serving(plugins=[plugin("odd", size=1), plugin("mark")]),
            {"odd": implementing("expand_chain", lambda self: None), **CLASSES},
        )
    assert str(caught.value) == "manifest: spec.plugins[0].config.size: unknown field"
