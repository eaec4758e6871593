"""Finds decode pods whose sidecar refuses every split request.

The first release's default sidecar does, and an upgrade restarts no pod. Hooks cannot read pods, so the pickers'
Deployments remember which decode templates were running when we took them over.
"""

from collections.abc import Iterator

from kthena import DEPLOYMENT, Condition, ServingContext
from plugins_builtin.endpoint_picker.deployments import POD_DIGEST
from plugins_builtin.endpoint_picker.model_pods import decode_role, has_sidecar
from plugins_builtin.endpoint_picker.options import Sidecar
from plugins_builtin.endpoint_picker.pools import POOL
from plugins_builtin.endpoint_picker.rbac import COMPONENT
from plugins_builtin.endpoint_picker.sidecar import refuses_prefill
from plugins_builtin.routing.backends import at_revision, live_revisions
from plugins_builtin.routing.objects import PREFIX, Object, annotate, annotation, digest, has_component

_REMEMBERED = PREFIX + "old-sidecars"


class OldSidecars:
    def __init__(self, ctx: ServingContext) -> None:
        running = list(_running(ctx))
        pickers = [each for each in ctx.cluster.list(DEPLOYMENT) if has_component(each, COMPONENT)]
        remembered = {key for each in pickers for key in (annotation(each, _REMEMBERED) or "").split(",")}
        is_upgrade = any(annotation(each, POD_DIGEST) is None for each in pickers)
        self._pinned = {revision for revision, sidecar, _ in running if refuses_prefill(sidecar)}
        self._inherited = {
            revision: key
            for revision, sidecar, key in running
            if "image" not in sidecar.model_fields_set and (is_upgrade or key in remembered)
        }

    def are_behind(self, revision: str | None) -> bool:
        """Whether that revision's picker could choose such a pod."""
        affected = self._pinned | self._inherited.keys()
        return revision in affected if revision else bool(affected)

    def remember(self, deployment: Object) -> None:
        if self._inherited:
            annotate(deployment, _REMEMBERED, ",".join(sorted(set(self._inherited.values()))))

    def conditions(self) -> Iterator[Condition]:
        fault = "a routing sidecar older than v0.10.0, which answers 403 to every split request"
        if self._pinned:
            yield Condition("SidecarCanSplit", False, "OldSidecar", f"sidecar.image is {fault}; unset it")
        elif self._inherited:
            message = f"decode pods from before the upgrade may run {fault}; edit their template to replace them"
            yield Condition("SidecarCanSplit", None, "OldSidecar", message)


def _running(ctx: ServingContext) -> Iterator[tuple[str, Sidecar, str]]:
    """Each revision with our sidecar on a v1 pool, and a key that changes only when its decode pods are replaced."""
    for revision in live_revisions(ctx):
        if found := decode_role(at_revision(ctx, revision)):
            sidecar, template = found[0].sidecar, found[1].entry_template
            if sidecar.pool_group == POOL.group and not has_sidecar(template.spec):
                yield revision, sidecar, digest(template.to_json())
