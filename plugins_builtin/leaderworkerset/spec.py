"""From a LeaderWorkerSet to its ModelServing."""

from collections.abc import Iterator
from typing import Any

from kthena import Problem, Translation
from plugins_builtin.leaderworkerset.api import EXCLUSIVE_TOPOLOGY, NAME, PLUGIN, PREFIX, LeaderWorkerSet, PodTemplate
from plugins_builtin.leaderworkerset.budget import budget, is_raised
from plugins_builtin.leaderworkerset.references import lost_in, texts_in

# As upstream's translator names it, so that the pods which that made keep their names.
ROLE = "default"
_GROUP = "spec.leaderWorkerTemplate"
_OURS = "spec.template.roles[0]"
_DEFAULT_SCHEDULER = "default-scheduler"
# A StatefulSet sets these. Here they would give all pods one name.
_OVERWRITTEN = ("hostname", "subdomain")
_QUEUE, _PRIORITY = "kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/priority-class"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
# Others, such as Argo CD's, would have a tool take the owned ModelServing for one of its own objects.
_FOLLOWED_ANNOTATIONS = ("modelserving.volcano.sh/", "scheduling.volcano.sh/")


def translate(lws: LeaderWorkerSet, *, live: bool) -> Translation:
    group = lws.spec.leader_worker_template
    leader = group.leader_template or group.worker_template
    role = {"name": ROLE, "replicas": 1, "entryTemplate": _template(leader), "workerReplicas": group.size - 1}
    # With no workers too, since it is what has the leader's name resolve.
    role["workerTemplate"] = _template(group.worker_template)
    plugins = list(_plugins(lws, live=live))
    spec = {} if lws.spec.replicas is None else {"replicas": lws.spec.replicas}
    origins = {
        "spec.replicas": "spec.replicas",
        "spec.rolloutStrategy": "spec.rolloutStrategy",
        f"{_OURS}.workerReplicas": f"{_GROUP}.size",
        f"{_OURS}.entryTemplate": f"{_GROUP}.{'leaderTemplate' if group.leader_template else 'workerTemplate'}",
        f"{_OURS}.workerTemplate": f"{_GROUP}.workerTemplate",
    }
    claims = (index for index, each in enumerate(plugins) if each["name"] == "volume-claims")
    origins |= {f"spec.plugins[{index}].config.templates": f"{_GROUP}.volumeClaimTemplates" for index in claims}
    return Translation(
        spec={
            **spec,
            "schedulerName": _scheduler(leader),
            "recoveryPolicy": "None" if group.restart_policy in ("None", "Default") else "ServingGroupRecreate",
            "rolloutStrategy": {"type": "ServingGroupRollingUpdate", "rollingUpdateConfiguration": budget(lws.spec)},
            "plugins": plugins,
            "template": {"roles": [role]},
        },
        labels={} if live else _without_prefix(lws.metadata.labels),
        annotations={
            key: value
            for key, value in _without_prefix(lws.metadata.annotations).items()
            if (key.startswith(_FOLLOWED_ANNOTATIONS) if live else key != _LAST_APPLIED)
        },
        left_out=[*_left_out(lws, live=live), *_left_out_of_pods(lws)],
        origins=origins,
    )


def _without_prefix(written: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in written.items() if not key.startswith(PREFIX)}


def _scheduler(template: PodTemplate) -> Any:
    return template.spec.get("schedulerName") or _DEFAULT_SCHEDULER


def _template(template: PodTemplate) -> dict[str, Any]:
    labels = {key: value for key, value in template.metadata.labels.items() if key != NAME}
    written = {"labels": labels, "annotations": dict(template.metadata.annotations)}
    metadata = {key: value for key, value in written.items() if value}
    spec = {key: value for key, value in template.spec.items() if key not in ("schedulerName", *_OVERWRITTEN)}
    return ({"metadata": metadata} if metadata else {}) | {"spec": spec}


def _plugins(lws: LeaderWorkerSet, *, live: bool) -> Iterator[dict[str, Any]]:
    group, labels = lws.spec.leader_worker_template, lws.metadata.labels
    topology = lws.metadata.annotations.get(EXCLUSIVE_TOPOLOGY)
    yield {"name": PLUGIN} | ({"config": {"exclusiveTopology": topology}} if topology else {})
    if live:
        # No operator runs then, so Services can go on selecting by the LeaderWorkerSet's name.
        yield {"name": "lws-standard-labels"}
    elif _QUEUE in labels:
        priority = {"priorityClass": labels[_PRIORITY]} if _PRIORITY in labels else {}
        yield {"name": "kueue", "config": {"queue": labels[_QUEUE], **priority}}
    if lws.spec.startup_policy == "LeaderReady" and group.size > 1:
        yield {"name": "start-order", "config": {"workersAfterEntry": "Ready"}}
    if group.volume_claim_templates:
        templates = [{key: each[key] for key in each if key != "status"} for each in group.volume_claim_templates]
        policy = group.persistent_volume_claim_retention_policy
        ends = {"whenScaled": policy.when_scaled, "whenDeleted": policy.when_deleted}
        yield {"name": "volume-claims", "config": {"templates": templates, **ends}}


def _left_out(lws: LeaderWorkerSet, *, live: bool) -> Iterator[Problem]:
    group, metadata = lws.spec.leader_worker_template, lws.metadata
    for path in lws.spec.unknown_fields("spec"):
        yield Problem(path, "is not carried over; check its spelling")
    if group.sub_group_policy:
        yield Problem(f"{_GROUP}.subGroupPolicy", "is not carried over: pods get no subgroup labels or placement")
    if lws.spec.network_config.subdomain_policy == "UniquePerReplica":
        yield Problem("spec.networkConfig", "is not carried over: only the leader has a name, LWS_LEADER_ADDRESS")
    if group.restart_policy == "RecreateGroupAfterStart":
        how = "a group waits for pods that pull their images, but not for those that have no node"
        yield Problem(f"{_GROUP}.restartPolicy", f"RecreateGroupAfterStart is carried over in part: {how}")
    if (
        group.leader_template
        and group.size > 1
        and _scheduler(group.leader_template) != _scheduler(group.worker_template)
    ):
        why = f"a group has one scheduler, so workers get the leader's, {_scheduler(group.leader_template)}"
        yield Problem(f"{_GROUP}.workerTemplate.spec.schedulerName", f"is not carried over: {why}")
    for key in metadata.annotations:
        if key.startswith(PREFIX) and key != EXCLUSIVE_TOPOLOGY:
            yield Problem("metadata.annotations", f"{key} is not carried over")
        elif key.startswith("volcano.sh/"):
            yield Problem("metadata.annotations", f"{key} is not carried over to the PodGroups")
    if group.volume_claim_templates:
        why = "the claims get other names, so the data in the LeaderWorkerSet's is not carried over"
        yield Problem(f"{_GROUP}.volumeClaimTemplates", why)
    if live:
        if _QUEUE in metadata.labels:
            yield Problem("metadata.labels", f"{_QUEUE} is not carried over; convert the LeaderWorkerSet instead")
        return
    if is_raised(lws.spec):
        yield Problem("spec.rolloutStrategy.rollingUpdateConfiguration.maxUnavailable", "comes to 0, so it becomes 1")
    for key in (each for each in metadata.labels if each.startswith(PREFIX)):
        yield Problem("metadata.labels", f"{key} is not carried over")
    for key, value in (("ownerReferences", metadata.owner_references), ("finalizers", metadata.finalizers)):
        if value:
            yield Problem(f"metadata.{key}", "is not carried over")


def _left_out_of_pods(lws: LeaderWorkerSet) -> Iterator[Problem]:
    """What a template takes for granted of the operator."""
    group = lws.spec.leader_worker_template
    for key, template in (("leaderTemplate", group.leader_template), ("workerTemplate", group.worker_template)):
        if template is None:
            continue
        for field in (each for each in _OVERWRITTEN if template.spec.get(each)):
            yield Problem(f"{_GROUP}.{key}.spec.{field}", "is not carried over, since the operator overwrites it")
        written = {"metadata": template.metadata.model_dump(), "spec": template.spec}
        for path, text in texts_in(written, f"{_GROUP}.{key}"):
            if why := lost_in(text, [lws.metadata.name]):
                yield Problem(path, why)
            elif text == "google.com/tpu" and path.endswith("limits"):
                yield Problem(path, "the operator's TPU_* variables are not carried over")
