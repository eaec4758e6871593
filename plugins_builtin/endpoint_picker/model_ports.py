"""Which port the model's pods listen on, while revisions may differ in that."""

from kthena import Condition, Context, ServingContext
from plugins_builtin.endpoint_picker.options import Options, options_in
from plugins_builtin.endpoint_picker.pools import POOL_READY, pool_name, port_of, served_kinds
from plugins_builtin.routing.backends import at_revision, leading_revision, live_revisions, serving_groups
from plugins_builtin.routing.conditions import not_ready
from plugins_builtin.routing.objects import PREFIX, Object, annotate, annotation

_UNSPLIT_PORT = PREFIX + "unsplit-port"


class ModelPorts:
    """A revision of `None` is the backend over all of them, which follows those that serve and not the live spec."""

    def __init__(self, options: Options, ctx: ServingContext) -> None:
        self._options, self._ctx = options, ctx
        self._unsplit = self._unsplit_port()

    def port(self, revision: str | None) -> int:
        own = at_revision(self._ctx, revision or leading_revision(self._ctx))
        if self._unsplit and not self._splits(own):
            return self._unsplit
        return (options_in(own) or self._options).target_port(own)

    def is_split(self, revision: str | None) -> bool:
        return self._splits(at_revision(self._ctx, revision or leading_revision(self._ctx)))

    def remember(self, pool: Object) -> Object:
        if self._unsplit:
            annotate(pool, _UNSPLIT_PORT, str(self._unsplit))
        return pool

    def disagreement(self) -> Condition | None:
        ports = {revision: self.port(revision) for revision in serving_groups(self._ctx)}
        if len(set(ports.values())) < 2:
            return None
        listed = ", ".join(f"{revision} on {port}" for revision, port in ports.items())
        message = (
            f"the serving revisions listen on different ports ({listed}); a pool or Service over all of them uses "
            f"{self.port(None)}, so its requests to the others fail until the rollout is finished or undone"
        )
        return not_ready(POOL_READY, "PortsDiffer", message)

    def _splits(self, own: Context) -> bool:
        return (options_in(own) or self._options).split(own.model_serving) is not None

    def _unsplit_port(self) -> int | None:
        """Once the spec splits its roles, `port` has to be the sidecar's. So the pools keep that of the older pods."""
        ctx = self._ctx
        unsplit = [each for each in live_revisions(ctx) if not self._splits(at_revision(ctx, each))]
        if not (unsplit and self._splits(ctx)):
            return None
        found = (ctx.cluster.get(kind, pool_name(ctx, each)) for each in (*unsplit, None) for kind in served_kinds(ctx))
        if (pool := next(filter(None, found), None)) is None:
            return None
        kept = annotation(pool, _UNSPLIT_PORT) or ""
        return int(kept) if kept.isdecimal() else port_of(pool)
