"""Asks for the companions of the whole ModelServing: the live chain's, and those that older pods may need."""

from collections.abc import Iterable
from dataclasses import replace

from kthena.plan.context import PlanContext
from kthena.plan.plugin_view import serving_context
from kthena.plan.units import Fleet, Group, revisions_in_use
from kthena.plugins.chain import Answers, Chain
from kthena.plugins.checks import Declared
from kthena.plugins.contexts import ServingContext
from kthena.plugins.instance import PluginInstance
from kthena.render.blueprint import Blueprint

_HOOK = "serving_companions"


def declared_for_serving(ctx: PlanContext, groups: Fleet[Group]) -> Answers[Declared]:
    """A plugin that shaped pods is asked, with the config that it had, until those pods' revision is out of use."""
    older = list(filter(None, map(ctx.revisions.blueprint, sorted(revisions_in_use(groups) - {ctx.update}))))
    former = _former_shapers(ctx.live.chain, older)
    if not (former or ctx.live.chain.implementing(_HOOK)):
        return Answers([], [])
    about = _with_revisions(ctx, serving_context(ctx, groups), older)
    declared, errors = ctx.live.chain.serving_companions(about)
    # A live hook that failed has claimed no names, and an older config must not write over its objects.
    for instance in () if errors else former:
        taken = set(map(_identity, declared))
        further, failures = Chain([instance]).serving_companions(about)
        declared += [each for each in further if _identity(each) not in taken]
        errors += failures
    return Answers(declared, errors)


def _former_shapers(live: Chain, older: Iterable[Blueprint]) -> list[PluginInstance]:
    """The entries that have since been removed or edited. All but those that shape pods are live in every revision."""
    known, former = [(each.meaning, each.scope) for each in live.implementing(_HOOK)], []
    for each in (instance for blueprint in older for instance in blueprint.chain.implementing(_HOOK)):
        if each.installed.shapes_pods and (each.meaning, each.scope) not in known:
            known.append((each.meaning, each.scope))
            former.append(each)
    return former


def _with_revisions(ctx: PlanContext, about: ServingContext, older: Iterable[Blueprint]) -> ServingContext:
    """In a rollout by role, pods may be on a revision that is no group's."""
    further = {
        each.label: replace(ctx.live.context(about.cluster), model_serving=each.serving, plugins=each.chain.plugins)
        for each in older
        if each.label not in about.revisions
    }
    return replace(about, revisions={**about.revisions, **further}) if further else about


def _identity(declared: Declared) -> tuple[str, str]:
    return declared.kind.resource, declared.body["metadata"]["name"]
