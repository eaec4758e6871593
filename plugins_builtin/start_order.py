from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Literal

from kthena import Context, Plugin, PodContext, Problem, Start, hookimpl


class StartOrder(Plugin):
    """Starts a role once others serve in its group, and workers once their entry pod is up."""

    takes_no_target = "use workersAfterEntry to start workers later"

    after: dict[str, tuple[str, ...]] = {}
    """For a role, the roles that must each have a serving replica before its pods are made."""
    workers_after_entry: Literal["Running", "Ready"] | None = None
    """What an entry pod must be before its workers are made."""

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        spec = ctx.model_serving.spec
        roles = [role.name for role in spec.template.roles]
        for role, earlier in self.after.items():
            for name in (each for each in (role, *earlier) if each not in roles):
                yield Problem(f"config.after.{role}", f"{name!r} names no role; the roles are {', '.join(roles)}")
            if not ctx.scope.covers(role):
                yield Problem(f"config.after.{role}", "has no effect, as the role is not in this entry's scope.roles")
        has_workers = any(each.worker_replicas for each in spec.template.roles if ctx.scope.covers(each.name))
        if not any(self.after.values()) and not (self.workers_after_entry and has_workers):
            why = "no role in its scope has workers" if self.workers_after_entry else "it is given no order"
            yield Problem("", f"has no effect, as {why}", warning=True)
        order = TopologicalSorter[str]()
        for entry, _ in ctx.entries(StartOrder):
            for role, earlier in entry.after.items():
                order.add(role, *earlier)
        try:
            order.prepare()
        except CycleError as error:
            if self.after.keys() & set(cycle := error.args[1]):
                yield Problem(
                    "config.after", f"has a cycle, so none of these could start: {' after '.join(cycle[::-1])}"
                )

    @hookimpl
    def hold_pod(self, start: Start, ctx: PodContext) -> str | None:
        # A replica that has its entry pod has started, and is completed whatever becomes of the other roles.
        awaited = [role for role in self.after.get(ctx.role_name, ()) if role in start.roles_down]
        if awaited and start.entry == "Absent":
            return f"{' and '.join(awaited)} to serve"
        if not ctx.is_entry and self.workers_after_entry and start.entry not in (self.workers_after_entry, "Ready"):
            return f"their entry pod to be {self.workers_after_entry}"
        return None
