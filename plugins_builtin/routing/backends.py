"""Which pods get requests.

A *backend* is a set of pods with the serving label: those of one revision, or of all when its revision is `None`.
"""

from collections import Counter
from collections.abc import Iterator

from kthena import Context, Problem, ServingContext

# An HTTPRoute's rule and a ModelRoute's both take this many.
MAX_BACKENDS = 16


def scope_problems(ctx: Context) -> Iterator[Problem]:
    """The scopes that a selector cannot express."""
    roles = [role.name for role in ctx.model_serving.spec.template.roles]
    if len(set(ctx.scope.roles)) > 1 and not all(map(ctx.scope.covers, roles)):
        yield Problem("scope.roles", "must name one role or all of them, since a backend's selector has no 'or'")
    if ctx.scope.target == "Worker":
        yield Problem("scope.target", "cannot be Worker, since entry pods always get requests")


def live_revisions(ctx: ServingContext) -> list[str]:
    """The revisions that have a group. Terminating ones count, so that a backend stays until its requests end."""
    return sorted({group.revision for group in ctx.groups})


def serving_groups(ctx: ServingContext) -> dict[str | None, int]:
    """How many groups of each revision serve. Sorted by revision, so that new counts do not reorder a route."""
    counts = Counter(group.revision for group in ctx.groups if group.serving and not group.terminating)
    return {revision: counts[revision] for revision in sorted(dict(counts.most_common(MAX_BACKENDS)))}


def leading_revision(ctx: ServingContext) -> str | None:
    """The revision with the most serving groups. A tie goes against the update, which may yet be undone."""
    standing: Counter[str | None] = Counter(group.revision for group in ctx.groups if not group.terminating)
    counts = serving_groups(ctx) or standing
    return max(counts, key=lambda revision: (counts[revision], revision != ctx.update_revision), default=None)


def at_revision(ctx: ServingContext, revision: str | None) -> Context:
    """The roles and the chain that a backend's pods were made with."""
    return ctx.revisions.get(revision, ctx) if revision else ctx
