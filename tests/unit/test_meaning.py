"""Equality of revisions: respelling a spec is no edit, and no edit passes for a respelling."""

import copy
import random

import pytest

from kthena import Label, Live, Plugin, Quantity, hookimpl
from kthena.api.models import PodTemplate
from kthena.api.parsing import parse
from kthena.api.pod_schema import POD_SPEC, item_type, structs
from kthena.k8s.objects import canonical, merge_patch
from kthena.plugins.chain_builder import ChainBuilder
from kthena.plugins.registry import Registry
from kthena.revisions.equality import Comparison, compare_role, instances_for, same_revision
from kthena.revisions.normalize import template_meaning
from kthena.revisions.stored import RevisionData
from tests.support.data import needs_data, real_crd
from tests.support.specs import plugin, role, serving, template


class Shape(Plugin):
    size: Quantity = "1Gi"
    flags: tuple[str, ...] = ()
    zones: frozenset[str] = frozenset()
    note: Live[str] = ""

    @hookimpl
    def on_pod_create(self): ...


class Hasher(Plugin):
    @hookimpl
    def revision_hash(self):
        return "same"


BUILDER = ChainBuilder(Registry({"shape": Shape, "hasher": Hasher}))


def data(manifest, shaped_by=()):
    spec = parse(manifest)[0].spec
    roles = {each.name: each for each in spec.template.roles}
    return RevisionData(spec.scheduler_name, tuple(spec.plugins), roles, frozenset(shaped_by))


def same(left, right):
    verdict = same_revision(data(left), data(right), BUILDER)
    assert verdict == same_revision(data(right), data(left), BUILDER)
    return verdict


def same_pod(left, right):
    return same(serving(role(pod=left)), serving(role(pod=right)))


def pod(**fields):
    return template(pod=fields)


def volume(**source):
    return pod(volumes=[{"name": "data", **source}])


def probe(**fields):
    return template(readinessProbe=merge_patch({"httpGet": {"port": 80}}, fields))


def limits(**amounts):
    return template(resources={"limits": amounts})


def env(*names):
    return template(env=[{"name": name, "value": "1"} for name in names])


def source(**value_from):
    return template(env=[{"name": "A", "valueFrom": value_from}])


def spread(**fields):
    return pod(topologySpreadConstraints=[{"topologyKey": "zone", **fields}])


def claim(**spec):
    return volume(ephemeral={"volumeClaimTemplate": {"spec": {"accessModes": ["ReadWriteOnce"], **spec}}})


def labelled(labels):
    return template() | {"metadata": {"labels": labels}}


PLAIN, PORT = template(), {"containerPort": 80}
RESPELT = [
    (PLAIN, template(args=None, env=[], resources={"limits": {}}, workingDir="", pod={"nodeSelector": {}})),
    (PLAIN, PLAIN | {"metadata": {"labels": {}, "annotations": None}}),
    (PLAIN, template(tty=False, securityContext={"privileged": False, "capabilities": {"add": []}})),
    (PLAIN, template(terminationMessagePath="/dev/termination-log", terminationMessagePolicy="File")),
    (PLAIN, pod(restartPolicy="Always", dnsPolicy="ClusterFirst", terminationGracePeriodSeconds=30)),
    (PLAIN, pod(enableServiceLinks=True, hostNetwork=False, securityContext={}, affinity={"nodeAffinity": {}})),
    (PLAIN, pod(schedulerName="overwritten")),
    (PLAIN, labelled({Label.ROLE: "overwritten"})),
    (PLAIN, env("GROUP_SIZE", "ENTRY_ADDRESS", "WORKER_INDEX")),
    *((limits(cpu=1), limits(cpu=amount)) for amount in ("1000m", "1", "1.0", "1e0", "+1")),
    (limits(cpu=0.5, memory="1Gi"), limits(memory="1024Mi", cpu="500m")),
    (limits(cpu=1), template(resources={"limits": {"cpu": 1}, "requests": {"cpu": "1000m"}})),
    (template(ports=[PORT]), template(ports=[PORT | {"protocol": "TCP", "hostPort": 0}])),
    tuple(template(ports=[PORT | port], pod={"hostNetwork": True}) for port in ({}, {"hostPort": 80})),
    *((template(image), template(image, imagePullPolicy="Always")) for image in ("app", "app:latest", "host:5/app")),
    *((template(image), template(image, imagePullPolicy="IfNotPresent")) for image in ("app:v1", "app@sha256:00")),
    (probe(), probe(httpGet={"scheme": "HTTP", "path": "/"}, periodSeconds=10, timeoutSeconds=1, failureThreshold=3)),
    (probe(), probe(initialDelaySeconds=0, periodSeconds=0, successThreshold=1)),
    (source(fieldRef={"fieldPath": "a"}), source(fieldRef={"fieldPath": "a", "apiVersion": "v1"})),
    *(
        (source(resourceFieldRef={"resource": "a"}), source(resourceFieldRef={"resource": "a", "divisor": divisor}))
        for divisor in ("0", 1)
    ),
    (volume(), volume(emptyDir={"medium": ""})),
    (volume(emptyDir={"sizeLimit": "1Gi"}), volume(emptyDir={"sizeLimit": 2**30})),
    (volume(secret={"secretName": "a"}), volume(secret={"secretName": "a", "defaultMode": 420, "optional": False})),
    (volume(hostPath={"path": "/a"}), volume(hostPath={"path": "/a", "type": ""})),
    (claim(), claim(volumeMode="Filesystem", resources={})),
    (pod(tolerations=[{"key": "a"}]), pod(tolerations=[{"key": "a", "operator": "Equal", "value": ""}])),
    (pod(serviceAccountName="a"), pod(serviceAccount="a")),
    (pod(serviceAccountName="a"), pod(serviceAccountName="a", serviceAccount="a")),
    (spread(labelSelector={}), spread(labelSelector={"matchLabels": {}})),
]
EDITED = [
    (env("A", "B"), env("B", "A")),
    (template(args=["a", "b"]), template(args=["b", "a"])),
    (template(args=["a"]), template(args=["a", ""])),
    (template(args=["1"]), template(args=["1000m"])),
    (spread(), spread(labelSelector={})),
    (claim(), claim(storageClassName="")),
    (PLAIN, labelled({"a": ""})),
    (PLAIN, pod(nodeSelector={"a": ""})),
    (pod(nodeSelector={"sizeLimit": "1"}), pod(nodeSelector={"sizeLimit": "1.0"})),
    *((PLAIN, pod(**{key: False})) for key in ("automountServiceAccountToken", "enableServiceLinks", "hostUsers")),
    (PLAIN, pod(terminationGracePeriodSeconds=0)),
    (PLAIN, template(securityContext={"runAsUser": 0})),
    *((PLAIN, template(securityContext={key: False})) for key in ("allowPrivilegeEscalation", "runAsNonRoot")),
    (PLAIN, template(imagePullPolicy="Always")),
    (PLAIN, limits(cpu=0)),
    (limits(memory="1G"), limits(memory="1Gi")),
    (limits(cpu=1), template(resources={"limits": {"cpu": 1}, "requests": {"cpu": 0}})),
    (limits(cpu=1), template(resources={"requests": {"cpu": 1}})),
    (template(ports=[PORT]), template(ports=[PORT | {"hostPort": 80}])),
    (template(ports=[PORT]), template(ports=[PORT | {"protocol": "UDP"}])),
    tuple(pod(initContainers=[{"name": "a", **policy}]) for policy in ({}, {"restartPolicy": "Always"})),
    (pod(tolerations=[{"key": "a"}]), pod(tolerations=[{"key": "a", "tolerationSeconds": 0}])),
    (volume(secret={"secretName": "a"}), volume(secret={"secretName": "a", "defaultMode": 0})),
    (volume(), volume(downwardAPI={})),
    (volume(), volume(sourceOfALaterRelease={})),
    # The API server refuses each right side, so the edit that mends it must not be taken for a respelling.
    *((PLAIN, template(**fault)) for fault in ({"resource": {}}, {"args": ""}, {"env": {}}, {"tty": 0})),
    *((PLAIN, template(livenessProbe=fault)) for fault in ({}, {"periodSeconds": 10})),
    *((PLAIN, pod(**fault)) for fault in ({"enableServiceLinks": 1}, {"runtimeClassName": ""})),
    (limits(cpu="500m"), limits(cpu="1/2")),
    (volume(hostPath={"path": "/a"}), volume(hostPath={"path": "/a"}, emptyDir={})),
]


@pytest.mark.parametrize(("left", "right"), RESPELT)
def test_a_respelt_pod_is_the_same(left, right):
    assert same_pod(left, right)


@pytest.mark.parametrize(("left", "right"), EDITED)
def test_an_edited_pod_is_not(left, right):
    assert not same_pod(left, right)


@needs_data
def test_every_default_of_upstreams_crd_is_a_respelling():
    def pairs(node):
        """A value with a text in each string field that has no default, and that value once defaulted."""
        if "items" in node:
            return tuple([side] for side in pairs(node["items"]))
        if "properties" not in node:
            return ({"a": "b"},) * 2 if node.get("type") == "object" else ("x", "x")
        fields = node["properties"]
        both = {key: pairs(child) for key, child in fields.items() if "default" not in child}
        defaults = {key: child["default"] for key, child in fields.items() if "default" in child}
        return {key: pair[0] for key, pair in both.items()}, {key: pair[1] for key, pair in both.items()} | defaults

    node = real_crd("kthena-modelserving")["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    for key in ("spec", "template", "roles", "entryTemplate"):
        node = node.get("items", node)["properties"][key]
    written, stored = pairs(node)
    assert written != stored and same_pod(written, stored)


def random_value(rng, type_name):
    """Every leaf is set, and to no default."""
    if type_name.startswith("List["):
        return [random_value(rng, item_type(type_name)) for _ in range(rng.randint(1, 2))]
    if type_name.startswith("Dict["):
        return {f"key-{index}": random_value(rng, item_type(type_name)) for index in range(2)}
    if type_name in structs():
        # The left-out fields can stand in for others or are overwritten, and a flag has no third value.
        fields = structs()[type_name].fields
        keys = [key for key in fields if key not in ("schedulerName", "serviceAccount") and fields[key] != "bool"]
        return {key: random_value(rng, fields[key]) for key in rng.sample(keys, min(len(keys), rng.randint(2, 6)))}
    number = rng.randrange(10_000, 10**9)
    return number if type_name in ("int", "Quantity") else f"text-{number}"


def respelt(rng, value, type_name):
    if type_name == "Quantity":
        return rng.choice([str(value), f"{value}000m", f"{value}.0", f"{value}0e-1"])
    if isinstance(value, list):
        return [respelt(rng, item, item_type(type_name)) for item in value]
    if not isinstance(value, dict):
        return value
    fields = structs()[type_name].fields if type_name in structs() else dict.fromkeys(value, item_type(type_name))
    items = [(key, respelt(rng, item, fields[key])) for key, item in value.items()]
    empty = {"List": [], "Dict": {}}
    items += [(key, rng.choice([None, empty.get(kind[:4])])) for key, kind in fields.items() if key not in value]
    return dict(rng.sample(items, len(items)))


def edits(value):
    """The value with one leaf changed or removed, or one list reversed."""
    if not isinstance(value, dict | list):
        yield value + type(value)(1)
        return
    if isinstance(value, list) and value != value[::-1]:
        yield value[::-1]
    for key in value if isinstance(value, dict) else range(len(value)):
        if not isinstance(value[key], dict | list):
            shorter = value.copy()
            del shorter[key]
            yield shorter
        for edit in edits(value[key]):
            edited = value.copy()
            edited[key] = edit
            yield edited


def test_random_pods_keep_their_meaning_when_respelt_and_lose_it_when_edited():
    def meaning(spec):
        return canonical(template_meaning(PodTemplate(spec=spec)))

    rng, edited = random.Random(3), 0
    for _ in range(40):
        spec = random_value(rng, POD_SPEC)
        before, expected = copy.deepcopy(spec), meaning(spec)
        assert spec == before
        assert meaning(respelt(rng, spec, POD_SPEC)) == expected, spec
        for edit in edits(spec):
            edited += 1
            assert meaning(edit) != expected, (spec, edit)
    assert edited > 1000


def chained(*plugins):
    return serving(role("prefill"), role("decode", workers=1), plugins=list(plugins))


def test_role_order_counts_and_policies_are_no_part_of_a_revision():
    assert same(
        serving(role("a"), role("b")),
        serving(
            role("b", replicas=3, maxUnavailable=2),
            role("a"),
            replicas=5,
            schedulerName="volcano",
            recoveryPolicy="None",
        ),
    )
    for edited in (
        serving(role("a")),
        serving(role("a"), role("c")),
        serving(role("a"), role("b", workers=1)),
        serving(role("a"), role("b", workerTemplate=template())),
        serving(role("a"), role("b"), schedulerName="default-scheduler"),
    ):
        assert not same(serving(role("a"), role("b")), edited)


@pytest.mark.parametrize(
    "plugins",
    [
        [plugin("shape", size="1024Mi", flags=[], note="live")],
        [plugin("shape", size=None) | {"type": "BuiltIn"}],
        [plugin("shape", {"roles": ["decode", "prefill"], "target": "All"})],
        [plugin("shape", {"roles": ["decode"]}), plugin("shape", {"roles": ["prefill"], "target": "Entry"})],
        [plugin("hasher"), plugin("shape")],
        [plugin("volcano-gang"), plugin("shape"), plugin("headless-service"), plugin("content-hash")],
    ],
)
def test_a_respelt_chain_is_the_same(plugins):
    assert same(chained(plugin("shape")), chained(*plugins))


@pytest.mark.parametrize(
    ("old", "new", "rolled"),
    [
        ([], [plugin("shape")], {"prefill", "decode"}),
        ([], [plugin("shape", {"roles": ["prefill"]})], {"prefill"}),
        ([], [plugin("shape", {"target": "Worker"})], {"decode"}),
        ([plugin("shape")], [plugin("shape")] * 2, {"prefill", "decode"}),
        ([plugin("shape", flags=["a", "b"])], [plugin("shape", flags=["b", "a"])], {"prefill", "decode"}),
        ([plugin("shape", zones=["a", "b"])], [plugin("shape", zones=["b", "a"])], set()),
        (
            [plugin("shape", {"roles": ["decode"]}), plugin("shape", size=2)],
            [plugin("shape", size=2), plugin("shape", {"roles": ["decode"]})],
            {"decode"},
        ),
    ],
)
def test_a_plugin_edit_concerns_the_roles_that_it_applies_to(old, new, rolled):
    left, right = data(chained(*old)), data(chained(*new))
    assert {name for name in left.roles if compare_role(left, right, name, BUILDER) is not Comparison.SAME} == rolled


def test_a_stored_entry_that_no_longer_parses_decides_nothing():
    live = data(chained())
    for stored in (plugin("shape", {"roles": ["decode"]}, removed=1), plugin("uninstalled", {"roles": ["decode"]})):
        old = data(chained(stored), shaped_by=[stored["name"]])
        assert [compare_role(old, live, name, BUILDER) for name in ("prefill", "decode")] == [
            Comparison.SAME,
            Comparison.UNKNOWN,
        ]
    assert same_revision(data(chained(plugin("uninstalled"))), live, BUILDER)


def test_an_old_unit_runs_its_stored_config_with_the_live_fields_and_plugins_of_today():
    stored = data(chained(plugin("shape", size=1, note="old"), plugin("headless-service")))
    live = [
        BUILDER.instance(entry)
        for entry in data(chained(plugin("hasher"), plugin("shape", size=2, note="new"))).plugins
    ]

    hasher, shape, *defaults = BUILDER.with_defaults(instances_for(stored, live, BUILDER))
    assert tuple(instance.name for instance in defaults) == BUILDER.registry.defaults
    assert (hasher.name, shape.plugin.size, shape.plugin.note) == ("hasher", "1", "new")


def test_a_live_field_of_a_default_reaches_a_revision_that_never_listed_it():
    builder = ChainBuilder(Registry({"first": Shape, "shape": Shape}, defaults=["first", "shape"]))
    live = [builder.instance(entry) for entry in data(chained(plugin("shape", size=2, note="new"))).plugins]

    instances = builder.with_defaults(instances_for(data(chained()), live, builder))
    assert [(instance.name, instance.plugin.size, instance.plugin.note) for instance in instances] == [
        ("first", "1Gi", ""),
        ("shape", "1Gi", "new"),
    ]
