"""A revision made ready to render: its roles, its chain and the contexts for its hooks."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import orjson

from kthena.api import names
from kthena.api.models import ModelServing, PluginScope, Role, copy_role
from kthena.api.names import IDENTITY_LABELS, Label
from kthena.k8s.objects import Object, pack
from kthena.k8s.variables import references
from kthena.plugins.chain import Chain
from kthena.plugins.cluster import Cluster
from kthena.plugins.contexts import GroupContext, PodContext, RoleContext
from kthena.plugins.pod_edits import containers
from kthena.plugins.results import Pod
from kthena.revisions.stored import Revision

_NO_SCOPE = PluginScope()
_OWN_ANNOTATIONS = (names.READY_HOOKS_REQUIRED, names.READY_HOOKS_DONE, names.RESTARTED_AT, names.UPDATED_IN_PLACE)


def owner_reference(serving: ModelServing, *, blocking: bool = True) -> Object:
    reference: Object = {"apiVersion": serving.api_version, "kind": serving.kind, "name": serving.name}
    return (
        reference
        | {"uid": serving.metadata.uid, "controller": True}
        | ({"blockOwnerDeletion": True} if blocking else {})
    )


def unit_labels(ctx: GroupContext) -> dict[str, str]:
    """The labels that tie a child to its group, or to its role replica."""
    labels = {Label.NAME: ctx.model_serving.name, Label.GROUP_NAME: ctx.group_name}
    return labels | {Label.ROLE: ctx.role_name, Label.ROLE_ID: ctx.role_id} if isinstance(ctx, RoleContext) else labels


class Blueprint:
    def __init__(self, revision: Revision, chain: Chain, live: ModelServing, counts: Mapping[str, int]) -> None:
        assert revision.data is not None
        self.label = revision.label
        self.data = revision.data
        self.chain = chain
        self._role_hashes = revision.role_hashes
        self._live = live
        self._counts = counts
        self._templates: dict[tuple[str, bool], bytes] = {}
        self._sizes: dict[tuple[str, bool], int] = {}

    @cached_property
    def roles(self) -> dict[str, Role]:
        """The revision's shapes with the live spec's counts and budgets, in the live spec's order."""
        order = [role.name for role in self._live.spec.template.roles]
        roles = {}
        for name in dict.fromkeys([*(name for name in order if name in self.data.roles), *self.data.roles]):
            shape, live = self.data.roles[name], self._live.spec.role(name)
            update: Object = {"replicas": self._counts.get(name, 1)}
            if live is not None:
                update |= {key: getattr(live, key) for key in ("max_unavailable", "max_surge", "partition")}
            roles[name] = copy_role(shape, **update)
        return roles

    @cached_property
    def serving(self) -> ModelServing:
        spec = self._live.spec
        own = {
            "template": spec.template.model_copy(update={"roles": list(self.roles.values())}),
            "scheduler_name": self.data.scheduler_name,
            "plugins": [instance.entry for instance in self.chain.instances],
        }
        return self._live.model_copy(update={"spec": spec.model_copy(update=own)})

    def group_context(self, cluster: Cluster, group: int) -> GroupContext:
        return GroupContext(**self._group_fields(cluster, group))

    def role_context(self, cluster: Cluster, group: int, role: str, replica: int) -> RoleContext:
        fields = self._group_fields(cluster, group)
        return RoleContext(**fields, role=self.roles[role], role_id=names.role_id(role, replica))

    def pod_context(self, cluster: Cluster, group: int, role: str, replica: int, worker: int) -> PodContext:
        return PodContext(**vars(self.role_context(cluster, group, role, replica)), worker_index=worker)

    def _group_fields(self, cluster: Cluster, group: int) -> dict[str, Any]:
        return {
            "model_serving": self.serving,
            "cluster": cluster,
            "plugins": self.chain.plugins,
            "scope": _NO_SCOPE,
            "group_name": names.group_name(self._live.name, group),
            "group_index": group,
            "revision": self.label,
        }

    def unshaped_pod(self, ctx: PodContext) -> Pod:
        """The pod before any plugin has seen it."""
        pod: Pod = orjson.loads(template := self._template(ctx.role_name, ctx.is_entry))
        replica = f"{ctx.group_name}-{ctx.role_id}"
        pod["metadata"]["name"] = f"{replica}-{ctx.worker_index}"
        pod["metadata"]["labels"] |= unit_labels(ctx)
        injected = {
            "GROUP_SIZE": str(ctx.role.worker_replicas + 1),
            "ENTRY_ADDRESS": f"{replica}-0.{self._live.namespace}",
            "WORKER_INDEX": str(ctx.worker_index),
        }
        for container in containers(pod, init=True):
            written = [entry for entry in container.get("env", ()) if str(entry.get("name")) not in injected]
            ours = [{"name": name, "value": value} for name, value in injected.items()]
            # Upstream puts ours last, where the kubelet cannot expand them in the template's own values.
            is_used = b"$(" in template and any(
                name in injected for entry in written for name in references(entry.get("value"))
            )
            container["env"] = ours + written if is_used else written + ours
        return pod

    def pod(self, ctx: PodContext) -> Pod:
        pod = self.unshaped_pod(ctx)
        self.chain.on_pod_create(pod, ctx)
        return pod

    def pod_bytes(self, cluster: Cluster, role: str, *, entry: bool) -> int:
        """The size of one such pod as JSON. Raises `HookError` if it cannot be shaped."""
        if (role, entry) not in self._sizes:
            self._sizes[role, entry] = len(pack(self.pod(self.pod_context(cluster, 0, role, 0, int(not entry)))))
        return self._sizes[role, entry]

    def revision_labels(self, role: str) -> dict[str, str]:
        role_hash = self._role_hashes.get(role) or self.data.role_hashes[role]
        return {Label.REVISION: self.label, Label.ROLE_TEMPLATE_HASH: role_hash}

    def _template(self, role: str, entry: bool) -> bytes:
        if (role, entry) not in self._templates:
            shape = self.data.roles[role]
            template = shape.entry_template if entry else shape.worker_template or shape.entry_template
            labels = {key: value for key, value in template.metadata.labels.items() if key not in IDENTITY_LABELS}
            labels |= self.revision_labels(role)
            metadata = {
                "name": "",
                "namespace": self._live.namespace,
                "labels": labels | ({Label.ENTRY: "true"} if entry else {}),
                "annotations": {k: v for k, v in template.metadata.annotations.items() if k not in _OWN_ANNOTATIONS},
                "ownerReferences": [owner_reference(self._live)],
            }
            spec = {"containers": [], **template.spec, "schedulerName": self.data.scheduler_name}
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
            self._templates[role, entry] = pack(pod)
        return self._templates[role, entry]
