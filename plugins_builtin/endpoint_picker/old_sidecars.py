"""Finds decode pods whose sidecar refuses every split request.

One from before v0.10.0 does if it has to read a v1 pool, since its allow-list then stays empty.
The first release's default is such a sidecar, and an upgrade restarts no pod. Hooks cannot read pods, so the
pickers' Deployments remember which templates were running when we took them over.
"""

from collections.abc import Iterator
from typing import NamedTuple

from kthena import DEPLOYMENT, Condition, Role, ServingContext
from plugins_builtin.endpoint_picker.deployments import POD_DIGEST
from plugins_builtin.endpoint_picker.flags import switch, take_flags
from plugins_builtin.endpoint_picker.model_pods import decode_role
from plugins_builtin.endpoint_picker.options import Sidecar
from plugins_builtin.endpoint_picker.pools import ALPHA_POOL, POOL
from plugins_builtin.endpoint_picker.rbac import COMPONENT
from plugins_builtin.endpoint_picker.sidecar import SIDECAR, is_current, is_old
from plugins_builtin.endpoint_picker.template import containers_by_path
from plugins_builtin.routing.backends import at_revision, live_revisions
from plugins_builtin.routing.objects import PREFIX, Object, annotate, annotation, digest, has_component

_REMEMBERED = PREFIX + "old-sidecars"


class _Suspect(NamedTuple):
    revision: str
    refuses: bool
    """The spec shows that it does. Otherwise it may, if its pods are from before the upgrade."""
    decode_key: str
    """Changes when a rollout by role replaces the decode pods."""
    group_key: str
    """Changes when a rollout by group does, which an edit of any role starts."""


class OldSidecars:
    def __init__(self, ctx: ServingContext) -> None:
        suspects, by_role = list(_suspects(ctx)), ctx.model_serving.spec.rolls_by_role
        pickers = [each for each in ctx.cluster.list(DEPLOYMENT) if has_component(each, COMPONENT)]
        remembered = {key for each in pickers for key in (annotation(each, _REMEMBERED) or "").split(",")}
        is_upgrade = any(annotation(each, POD_DIGEST) is None for each in pickers)
        self._pinned = [each for each in suspects if each.refuses]
        self._inherited = [
            each
            for each in suspects
            if not each.refuses and (is_upgrade or (each.decode_key if by_role else each.group_key) in remembered)
        ]

    def are_behind(self, revision: str | None) -> bool:
        """Whether that revision's picker could choose such a pod."""
        return any(revision in (None, each.revision) for each in (*self._pinned, *self._inherited))

    def remember(self, deployment: Object) -> None:
        # Both keys, since the rollout strategy can change without replacing a pod.
        if keys := {key for each in self._inherited for key in (each.decode_key, each.group_key)}:
            annotate(deployment, _REMEMBERED, ",".join(sorted(keys)))

    def conditions(self) -> Iterator[Condition]:
        fault = "a routing sidecar older than v0.10.0, which answers 403 to every split request"
        if self._pinned:
            message = f"sidecar.image or the decode template names {fault}; use a newer image"
            yield Condition("SidecarCanSplit", False, "OldSidecar", message)
        elif self._inherited:
            message = f"decode pods from before the upgrade may run {fault}; edit their template to replace them"
            yield Condition("SidecarCanSplit", None, "OldSidecar", message)


def _suspects(ctx: ServingContext) -> Iterator[_Suspect]:
    for revision in live_revisions(ctx):
        own = at_revision(ctx, revision)
        if (found := decode_role(own)) is None:
            continue
        sidecar, decode = found[0].sidecar, found[1]
        if (refuses := _refuses(sidecar, decode)) is not False:
            image = sidecar.image if "image" in sidecar.model_fields_set else None
            roles = {role.name: _shape(role) for role in own.model_serving.spec.template.roles}
            yield _Suspect(revision, bool(refuses), digest([image, _shape(decode)]), digest([image, roles]))


def _refuses(sidecar: Sidecar, decode: Role) -> bool | None:
    """`None` when the spec does not tell."""
    containers = (each for _, each in containers_by_path(decode.entry_template.spec))
    if written := next((each for each in containers if each.get("name") == SIDECAR), None):
        words = {key: [str(word) for word in written.get(key) or ()] for key in ("command", "args")}
        image, is_protected = str(written.get("image")), switch(words, "enable-ssrf-protection")
        if is_current(image) or take_flags(words, ["pool-group"]) == ("pool-group", ALPHA_POOL.group):
            return False
        return True if is_old(image) and is_protected else None
    # The default image is current, but pods from before the upgrade have an older default.
    if sidecar.pool_group != POOL.group or ("image" in sidecar.model_fields_set and is_current(sidecar.image)):
        return False
    return True if is_old(sidecar.image) else None


def _shape(role: Role) -> object:
    workers = role.worker_template.to_json() if role.worker_replicas and role.worker_template else None
    return [role.entry_template.to_json(), role.worker_replicas, workers]
