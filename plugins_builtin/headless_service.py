from collections.abc import Iterator
from typing import Any

from kthena import SERVICE, Label, Plugin, RoleContext, hookimpl


class HeadlessService(Plugin):
    """Makes `ENTRY_ADDRESS` resolve, for each replica of a role that has a worker template."""

    writes = (SERVICE,)
    replaceable = (SERVICE,)

    @hookimpl
    def role_companions(self, ctx: RoleContext) -> Iterator[dict[str, Any]]:
        if ctx.role.worker_template is None:
            return
        yield {
            "apiVersion": SERVICE.api_version,
            "kind": SERVICE.kind,
            "metadata": {"name": f"{ctx.group_name}-{ctx.role_id}-0"},
            "spec": {
                "clusterIP": "None",
                # The entry pod is not ready until its workers have found it.
                "publishNotReadyAddresses": True,
                "selector": {
                    Label.GROUP_NAME: ctx.group_name,
                    Label.ROLE: ctx.role_name,
                    Label.ROLE_ID: ctx.role_id,
                    Label.ENTRY: "true",
                },
            },
        }
