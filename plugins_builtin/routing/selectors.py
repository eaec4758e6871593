"""What a backend selects, also while its pods change their revision or the routed role changes its name."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from kthena import Condition, Context, Kind, Label, PluginScope, Role, ServingContext
from plugins_builtin.routing.backends import at_revision, leading_revision, live_revisions, serving_groups
from plugins_builtin.routing.conditions import not_ready
from plugins_builtin.routing.objects import PREFIX, Object, annotate, annotation

_PROMOTED_FROM = PREFIX + "promoted-from"
_ROLES = PREFIX + "routed-roles"
_ROUTERS = ("gateway-route", "endpoint-picker", "model-route")


def scoped_role(scope: PluginScope) -> str | None:
    return scope.roles[0] if len(set(scope.roles)) == 1 else None


def selector_of(backend: Object) -> Object:
    """Of a Service, a pool of either version or a ModelServer."""
    spec = backend.get("spec", {})
    found: Object = spec.get("selector") or spec.get("workloadSelector") or {}
    return found.get("matchLabels") or found


def _images(role: Role) -> list[str | None]:
    return [each.get("image") for each in role.entry_template.spec.get("containers", ())]


@dataclass(frozen=True)
class Selectors:
    """For one plugin's backends.

    When a new revision makes the same pods, the groups are *promoted* to it at once, with no drain. The old revision's
    backend then selects every revision, for as long as it is in use.
    """

    ctx: ServingContext
    plugin: str
    kinds: Sequence[Kind]
    name: Callable[[Context, str | None], str]

    def promoted(self, in_use: Collection[str]) -> list[str]:
        """The revisions that have no group, but a backend in use. A name may be hashed, so the object is asked."""
        ctx = self.ctx
        used = filter(None, map(self._get, in_use))
        found = {selector_of(each).get(Label.SERVING_REVISION) or annotation(each, _PROMOTED_FROM) for each in used}
        gone = filter(None, found.difference(live_revisions(ctx)))
        return sorted(each for each in gone if self.name(ctx, each) in in_use)

    def reach(self, revision: str | None) -> str | None:
        """The revision that this one's backend selects."""
        return revision if revision in live_revisions(self.ctx) else None

    def remember(self, backend: Object, revision: str | None) -> Object:
        if revision and not self.reach(revision):
            annotate(backend, _PROMOTED_FROM, revision)
        if revision is None and self.roles_differ():
            # Its selector moves on to the new role, and a rollback needs the old one again.
            annotate(backend, _ROLES, " ".join(f"{each}={self.role(each) or ''}" for each in live_revisions(self.ctx)))
        return backend

    def labels(self, revision: str | None, role: str | None = None) -> dict[str, str]:
        labels = {Label.NAME: self.ctx.model_serving.name, Label.SERVING: "true"}
        if revision := self.reach(revision):
            labels[Label.SERVING_REVISION] = revision
        if role := role or self.role(revision or leading_revision(self.ctx)):
            labels[Label.ROLE] = role
        return labels

    def role(self, revision: str | None) -> str | None:
        """The scope is live. A revision from before its role existed keeps the role that was routed for it."""
        ctx, role = self.ctx, scoped_role(self.ctx.scope)
        if role is None:
            return None
        by_role = ctx.model_serving.spec.rolls_by_role
        # In a rollout by role, a group's revision tells which roles it runs only while the group is available.
        asked = {group.revision for group in ctx.groups if group.available} if by_role else {revision}
        if any(at_revision(ctx, each).model_serving.spec.role(role) for each in asked):
            return role
        if by_role and role in ctx.roles and ctx.roles[role].updated:
            return role
        former = self._former_role(revision, role)
        return self._inferred_role(revision, role) if former == role and not by_role else former

    def can_select(self, revision: str | None) -> bool:
        """Not if the revision lacks the routed role, and no other is known to have been routed for it."""
        role = self.role(revision)
        return role is None or at_revision(self.ctx, revision).model_serving.spec.role(role) is not None

    def lacking_role(self, condition: str) -> Condition | None:
        """Groups serve, but none has a role to send requests to."""
        serving = () if self.ctx.model_serving.spec.rolls_by_role else serving_groups(self.ctx)
        if not serving or any(map(self.can_select, serving)):
            return None
        return not_ready(condition, "RoutedRoleMissing", f"no serving group has the role {scoped_role(self.ctx.scope)}")

    def roles_differ(self) -> bool:
        """Then no one selector reaches all the pods that should get requests."""
        return len({self.role(each) for each in (self.ctx.update_revision, *live_revisions(self.ctx))}) > 1

    def _former_role(self, revision: str | None, otherwise: str) -> str | None:
        backend = self._get(self.name(self.ctx, revision)) or self._get(self.name(self.ctx, None))
        if backend is None:
            return otherwise
        noted = dict(each.partition("=")[::2] for each in (annotation(backend, _ROLES) or "").split())
        return noted.get(revision or "", selector_of(backend).get(Label.ROLE)) or None

    def _inferred_role(self, revision: str | None, role: str) -> str | None:
        """For when no backend remembers it: after a stop, or in a plugin that has just been added."""
        spec, own = self.ctx.model_serving.spec, at_revision(self.ctx, revision).model_serving.spec.template.roles
        dropped, routed = [each for each in own if not spec.role(each.name)], spec.role(role)
        alike = [each for each in own if routed and _images(each) == _images(routed)]
        renamed = [each for each in alike if each in dropped]
        # Moving a scope or adding a router makes no revision, so a stored scope may be outdated, or not be there.
        stored = [each for each in self.ctx.stored_plugins.get(revision or "", ()) if each.name in _ROUTERS]
        # An image that several roles run tells nothing.
        if stored and not (renamed and len(alike) == 1):
            return scoped_role(min(stored, key=lambda each: each.name != self.plugin).scope or PluginScope())
        likely = renamed or dropped or own
        return likely[0].name if len(likely) == 1 else role

    def _get(self, name: str) -> Object | None:
        return next(filter(None, (self.ctx.cluster.get(kind, name) for kind in self.kinds)), None)
