from collections.abc import Iterator, Sequence

from pydantic import Field

from kthena import CONFIG_MAP, Condition, Context, InvalidSpecError, Plugin, PluginEntry, ServingContext, hookimpl
from plugins_builtin.preset.merging import combine
from plugins_builtin.preset.reading import NotFoundError, read_preset

CONDITION = "PresetsCombined"


class Preset(Plugin):
    """Stands for a chain that is kept in a ConfigMap. Later entries for the same plugins merge over it."""

    reads = (CONFIG_MAP,)
    takes_no_scope = "a preset takes no scope; give scopes to the entries in it, or to those after it"

    name: str = Field(pattern="^[a-z0-9]([-.a-z0-9]*[a-z0-9])?$", max_length=253)
    """The ConfigMap, in the ModelServing's namespace or else the controller's."""

    @hookimpl
    def expand_chain(self, rest: Sequence[PluginEntry], ctx: Context) -> list[PluginEntry]:
        _, entries = read_preset(self.name, ctx)
        return combine(entries, rest, [role.name for role in ctx.model_serving.spec.template.roles])

    @hookimpl
    def status_conditions(self, ctx: ServingContext) -> Iterator[Condition]:
        try:
            place, entries = read_preset(self.name, ctx)
        except InvalidSpecError as error:
            reason = "ConfigNotFound" if isinstance(error, NotFoundError) else "CombineBaseError"
            yield Condition(CONDITION, False, "Stopped" if ctx.stopped else reason, str(error), "Ready")
            return
        unparsed = {entry.name for entry in ctx.model_serving.spec.plugins} - ctx.plugins.keys()
        # No parent for the two faults: SpecValid has the field and the cause, and Ready should carry those.
        reason = "Stopped" if ctx.stopped else "CombineBaseError"
        if ctx.scope.roles or (ctx.scope.target or "All") != "All":
            yield Condition(CONDITION, False, reason, f"{place} is listed with a scope, which a preset cannot have")
        elif bad := sorted(unparsed.intersection(entry.name for entry in entries)):
            message = f"{place} does not give a valid entry for {', '.join(bad)}; the condition SpecValid says why"
            yield Condition(CONDITION, False, reason, message)
        else:
            yield Condition(CONDITION, True, "Combined", place, "Ready")
