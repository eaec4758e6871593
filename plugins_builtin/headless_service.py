import re
from collections.abc import Iterator
from typing import Any

from kthena import SERVICE, Context, GroupContext, Label, Plugin, Problem, RoleContext, hookimpl
from plugins_builtin._lws_variables import unset_variables
from plugins_builtin._templates import commands, items, pod_specs
from plugins_builtin.engines.dns import resolver_warnings

# Not with a domain after it, which the node's resolver may forward to the cluster's.
_READS_ADDRESS = re.compile(r"^(?![ \t]*#).*?\$[({]?(?:ENTRY|LWS_LEADER)_ADDRESS\b(?![)}]?\.)", re.M)


class HeadlessService(Plugin):
    """Makes `ENTRY_ADDRESS` resolve, for each replica of a role that has a worker template."""

    writes = (SERVICE,)
    replaceable = (SERVICE,)

    stable_names: bool = False
    """Also name each replica that has no workers, and each role of each group."""

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        """Warns of pods that would never find their entry pod."""
        yield from unset_variables(ctx)
        for pod in pod_specs(ctx):
            role = ctx.model_serving.spec.role(pod.role)
            for warning in resolver_warnings(pod, gets_cluster_dns=False):
                if role and role.worker_replicas and any(_reads_address(each) for _, each in pod.containers()):
                    yield warning

    @hookimpl
    def role_companions(self, ctx: RoleContext) -> Iterator[dict[str, Any]]:
        if ctx.role.worker_template is not None or self.stable_names:
            selector = _entries(ctx, ctx.role_name) | {Label.ROLE_ID: ctx.role_id}
            # The entry pod is not ready until its workers have found it.
            yield _service(f"{ctx.group_name}-{ctx.role_id}-0", publishNotReadyAddresses=True, selector=selector)

    @hookimpl
    def group_companions(self, ctx: GroupContext) -> Iterator[dict[str, Any]]:
        for role in ctx.model_serving.spec.template.roles if self.stable_names else ():
            if ctx.scope.covers(role.name):
                yield _service(f"{ctx.group_name}-{role.name}", selector=_entries(ctx, role.name))


def _reads_address(container: dict[str, Any]) -> bool:
    values = (str(each.get("value")) for each in items(container, "env", dict))
    return any(map(_READS_ADDRESS.search, (*commands(container), *values)))


def _entries(ctx: GroupContext, role: str) -> dict[str, str]:
    return {Label.GROUP_NAME: ctx.group_name, Label.ROLE: role, Label.ENTRY: "true"}


def _service(name: str, **spec: object) -> dict[str, Any]:
    metadata, spec = {"name": name}, {"clusterIP": "None", **spec}
    return {"apiVersion": SERVICE.api_version, "kind": SERVICE.kind, "metadata": metadata, "spec": spec}
