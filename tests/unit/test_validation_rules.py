"""The rules of a ModelServing, and the CRD that holds some of them."""

import pytest

from kthena.api.budget import Budget
from kthena.api.crd import crd
from kthena.api.models import RollingUpdateConfiguration
from kthena.api.parsing import parse
from kthena.api.validation import validate
from kthena.offline import render as preview
from kthena.plugins.cluster import StaticSource
from kthena.plugins.registry import Registry
from tests.support.data import needs_data, real_crd
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

REGISTRY = Registry()
ROLE = "spec.template.roles[0]"
UPDATE = "spec.rolloutStrategy.rollingUpdateConfiguration"
GANG = "spec.template.gangPolicy.minRoleReplicas"
TOPOLOGY = "spec.template.networkTopology.rolePolicy"


def by_role(*roles, **spec):
    return serving(*roles, rolloutStrategy=BY_ROLE, **spec)


def gang(**minimums):
    return serving(role(replicas=2), group={"gangPolicy": {"minRoleReplicas": minimums}})


def topology(**policy):
    return serving(group={"networkTopology": {"rolePolicy": policy}})


def with_metadata(**metadata):
    return serving(role(pod=template() | {"metadata": metadata}))


def lacking(key):
    return serving({name: value for name, value in role().items() if name != key})


UNUSED_TEMPLATES = [
    {},
    {"spec": {"containers": []}},
    template("app:v1\n"),
    template() | {"metadata": {"labels": {"model": "org/llama"}}},
]
# "-1-server-1-0" takes 13 of a pod name's 63 characters.
ALLOWED = [
    serving(name="a" * 50, replicas=9),
    serving(role("a" * 12, replicas=0), *(role(name) for name in "bcd"), replicas=0),
    serving(replicas=50_000),
    serving(role(pod=template("", pod={"initContainers": [{"name": "init", "image": "a b"}]}))),
    serving(role(workerTemplate=template()), schedulerName="any", group={"restartGracePeriodSeconds": -1}),
    serving(rolloutStrategy=rolling(maxUnavailable=9, partition=9), recoveryPolicy="ServingGroupRecreate"),
    serving(rolloutStrategy=rolling(maxUnavailable="25%", partition="100%"), replicas=4),
    serving(rolloutStrategy=rolling(maxUnavailable="25%"), replicas=0),
    serving(rolloutStrategy=rolling(maxUnavailable=0, maxSurge="1%")),
    serving(rolloutStrategy=rolling(maxUnavailable="0050%", partition="00000%"), replicas=2),
    serving(role(maxUnavailable=5)),
    *(serving(role(workerTemplate=each)) for each in UNUSED_TEMPLATES),
    by_role(role(replicas=0), recoveryPolicy="None"),
    by_role(role(replicas=2, maxUnavailable="50%", partition=9)),
    by_role(role(maxUnavailable=0, maxSurge=1)),
    gang(server=0),
    gang(server=2),
    topology(mode="soft", highestTierAllowed=0, highestTierName="a" * 253),
    with_metadata(labels={"example.com/a_b.c": ""}, annotations={"Example.com/A": "any, text"}),
    serving(plugins=[plugin("demo-pod-tweaks", {"roles": ["server"], "target": "Worker"}) | {"type": "BuiltIn"}]),
]
REFUSED = [
    (serving(name="a" * 50, replicas=10), "metadata.name", "1 over 63 characters"),
    (serving(role("a"), role(), name="a" * 56), "metadata.name", "-1-server-1-0', 6 over 63"),
    (serving(name="a" * 50, replicas=9, rolloutStrategy=rolling(maxSurge=1)), "metadata.name", "1 over 63"),
    *((serving(name=name), "metadata.name", "start with a letter") for name in ("7b", "a.b", "Llm", "llm-", "", "a\n")),
    (serving() | {"metadata": {"name": "llm", "namespace": "a,b"}}, "metadata.namespace", "a-z, 0-9"),
    *((serving(role(name)), f"{ROLE}.name", "at most 12 of a-z") for name in ("a" * 13, "Decode", "1st", "a-", "a_b")),
    (serving(role(), role()), "spec.template.roles[1].name", "'server' is used twice"),
    (serving(*map(role, "abcde")), "spec.template.roles", "1 to 4 roles"),
    (serving(group={"roles": []}), "spec.template.roles", "1 to 4 roles"),
    (serving(replicas=-1), "spec.replicas", "0 or more"),
    (serving(replicas=True), "spec.replicas", "a whole number"),
    (serving(replicas=50_001), "spec.replicas", "at most 50,000"),
    (serving(revisionHistoryLimit=-1), "spec.revisionHistoryLimit", "0 or more"),
    (serving(revisionHistoryLimit=2**31), "spec.revisionHistoryLimit", "at most 2147483647"),
    (serving(role(replicas=-1)), f"{ROLE}.replicas", "0 or more"),
    (serving(role(workerReplicas=-1)), f"{ROLE}.workerReplicas", "0 or more"),
    (serving(role(workerReplicas=1)), f"{ROLE}.workerTemplate", "is required when workerReplicas"),
    *((lacking(key), f"{ROLE}.{key}", "is required") for key in ("name", "entryTemplate", "workerReplicas")),
    (serving(role(entryTemplate={})), f"{ROLE}.entryTemplate.spec.containers", "at least one container"),
    *(
        (serving(role(workers=1, workerTemplate=each)), f"{ROLE}.workerTemplate.{path}", message)
        for each, (path, message) in zip(
            UNUSED_TEMPLATES,
            [
                *[("spec.containers", "at least one container")] * 2,
                ("spec.containers[0].image", "space"),
                ("metadata.labels.model", "63 letters"),
            ],
            strict=True,
        )
    ),
    (serving(role(pod=template(" "))), f"{ROLE}.entryTemplate.spec.containers[0].image", "blank"),
    (serving(role(workerTemplate=template("a b"))), f"{ROLE}.workerTemplate.spec.containers[0].image", "space"),
    (with_metadata(name="pod"), f"{ROLE}.entryTemplate.metadata.name", "unknown field"),
    (with_metadata(labels={"model": "org/llama"}), f"{ROLE}.entryTemplate.metadata.labels.model", "63 letters"),
    (with_metadata(labels={"a b": "c"}), f"{ROLE}.entryTemplate.metadata.labels.a b", "the key must"),
    (with_metadata(annotations={"a/b/c": ""}), f"{ROLE}.entryTemplate.metadata.annotations.a/b/c", "the key must"),
    *(
        (serving(rolloutStrategy=rolling(**{key: value})), f"{UPDATE}.{key}", "percentage")
        for key in ("maxUnavailable", "maxSurge", "partition")
        for value in (-1, "101%", "1", "2.5%", "-1%", "%", "\u0661%", 0.5)
    ),
    (serving(rolloutStrategy=rolling(maxUnavailable=0)), f"{UPDATE}.maxUnavailable", "comes to 0"),
    (serving(rolloutStrategy=rolling(maxUnavailable="25%"), replicas=3), f"{UPDATE}.maxUnavailable", "comes to 0"),
    (serving(rolloutStrategy=rolling() | BY_ROLE), UPDATE, "does not apply to RoleRollingUpdate"),
    (serving(rolloutStrategy={"type": "Recreate"}), "spec.rolloutStrategy.type", "'RoleRollingUpdate'"),
    (serving(role(partition=0)), f"{ROLE}.partition", "needs spec.rolloutStrategy.type: RoleRollingUpdate"),
    (serving(role(maxSurge=1)), f"{ROLE}.maxSurge", "needs spec.rolloutStrategy.type: RoleRollingUpdate"),
    (by_role(role(maxUnavailable=2)), f"{ROLE}.maxUnavailable", "at most the role's replicas (1)"),
    (by_role(role(maxUnavailable="99%")), f"{ROLE}.maxUnavailable", "comes to 0"),
    (by_role(role(partition="half")), f"{ROLE}.partition", "percentage"),
    (by_role(recoveryPolicy="ServingGroupRecreate"), "spec.recoveryPolicy", "cannot be combined"),
    (gang(sever=1), f"{GANG}.sever", "names no role; did you mean 'server'?"),
    *((gang(server=count), f"{GANG}.server", "between 0 and the role's replicas (2)") for count in (-1, 3)),
    (topology(mode="firm"), f"{TOPOLOGY}.mode", "'hard' or 'soft'"),
    (topology(highestTierAllowed=-1), f"{TOPOLOGY}.highestTierAllowed", "0 or more"),
    (topology(highestTierName="a" * 254), f"{TOPOLOGY}.highestTierName", "at most 253"),
    (serving(plugins=[{"name": "content-hash", "type": "Webhook"}]), "spec.plugins[0].type", "'BuiltIn'"),
    (serving(plugins=[plugin("content-hash", {"target": "entry"})]), "spec.plugins[0].scope.target", "mean 'Entry'?"),
    (serving(plugins=[plugin("content-hash", {"roles": ["sever"]})]), "spec.plugins[0].scope.roles[0]", "'server'?"),
    (serving(plugins=[plugin("content-hash", size=1)]), "spec.plugins[0].config.size", "unknown field"),
    (serving(plugins=[{"name": "content-hash", "config": "x"}]), "spec.plugins[0].config", "must be a mapping"),
]


@pytest.mark.parametrize("manifest", ALLOWED)
def test_allowed(manifest):
    assert preview.check(manifest, REGISTRY, StaticSource()) == []


@pytest.mark.parametrize(("manifest", "path", "message"), REFUSED)
def test_refused(manifest, path, message):
    (problem,) = preview.check(manifest, REGISTRY, StaticSource())
    assert problem.path == path and message in problem.message


@pytest.mark.parametrize("junk", [0, False, "", {}, [1]])
@pytest.mark.parametrize("key", ["initContainers", "env"])
def test_the_controller_refuses_what_it_could_not_render(key, junk):
    pod = template(env=junk) if key == "env" else template(pod={key: junk})
    (problem,) = validate(parse(serving(role(pod=pod)))[0], admitting=False)
    assert problem.path.endswith(key)


def test_a_percentage_that_scaling_rounds_to_zero_stays_valid_and_counts_as_one():
    scaled, _ = parse(serving(rolloutStrategy=rolling(maxUnavailable="25%"), replicas=3))
    assert validate(scaled, admitting=False) == []
    assert Budget.of(scaled.spec.rolling_update, 3).max_unavailable == 1


def test_unavailable_rounds_down_and_the_others_up():
    settings = RollingUpdateConfiguration(max_unavailable="25%", max_surge="25%", partition="25%")
    assert Budget.of(settings, 10) == Budget(desired=10, max_unavailable=2, max_surge=3, partition=3)


def fields_of(definition):
    """Each field's rules, down to the pod specs."""

    def walk(node, path):
        inner = node.get("properties", {}) | {"*": node.get("items") or node.get("additionalProperties")}
        rules = {key: node[key] for key in node.keys() - {"description", "properties", "items", "additionalProperties"}}
        # `type` has a default, so to require it changes nothing.
        required = {key for key in rules.pop("required", ()) if "default" not in inner[key]}
        rules |= {"required": required, "x-kubernetes-validations": len(node.get("x-kubernetes-validations", ()))}
        if not path.endswith("Template.spec"):
            yield path, {key: rule for key, rule in rules.items() if key != "anyOf"}
            for key, child in inner.items():
                yield from walk(child, f"{path}.{key}") if child else ()

    (version,) = definition["spec"]["versions"]
    return dict(walk(version["schema"]["openAPIV3Schema"], ""))


@needs_data
def test_our_crd_is_upstreams_with_only_the_stated_additions():
    ours, theirs = crd(), real_crd("kthena-modelserving")
    our_fields, their_fields = fields_of(ours), fields_of(theirs)

    assert our_fields.keys() ^ their_fields.keys() == {
        *(
            f".{UPDATE}.maxSurge",
            ".spec.template.roles.*.maxSurge",
            ".spec.revisionHistoryLimit",
            ".status.collisionCount",
        )
    }
    # One more rule keeps minRoleReplicas from being removed and added again.
    their_fields[".spec.template.gangPolicy"]["x-kubernetes-validations"] += 1
    their_fields[".status"]["default"] = {"observedGeneration": -1}
    assert {path: our_fields[path] for path in their_fields} == their_fields
    assert ours["metadata"]["name"] == theirs["metadata"]["name"]
    assert ours["spec"]["names"].pop("shortNames") == ["msv"]
    for key in ("group", "names", "scope"):
        assert ours["spec"][key] == theirs["spec"][key]
    for key in ("name", "served", "storage", "subresources"):
        assert ours["spec"]["versions"][0][key] == theirs["spec"]["versions"][0][key]
