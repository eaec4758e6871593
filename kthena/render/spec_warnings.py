"""What is valid but surely a mistake. Where there is doubt, or a hook fails, there is no warning."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from pydantic import ValidationError

from kthena.api.models import ModelServing, PodTemplate
from kthena.api.problems import Problem, located, one_line
from kthena.k8s.objects import clone, without_nulls
from kthena.plugins.chain_builder import ListedChain
from kthena.plugins.cluster import Cluster
from kthena.plugins.contexts import Context
from kthena.plugins.instance import HookError, PluginInstance
from kthena.render.blueprint import Blueprint

Raised = dict[PluginInstance, list[Problem]]
"""Warnings as their plugins gave them."""

# Together they fit in one condition's message, and in an object's burst of events.
_MAX_WARNINGS, _MAX_PATH, _MAX_MESSAGE = 8, 150, 300
# Gang strategies are tried on whole role replicas.
_MAX_TRIAL_PODS = 256


def spec_warnings(raised: Raised, listed: ListedChain, trial: Blueprint, ctx: Context) -> list[Problem]:
    """`trial` renders the live spec, which is valid."""
    found = [
        *_confirmed(raised, trial, ctx),
        *_empty_scopes(listed, ctx.model_serving),
        *_overridden(listed, trial, ctx.cluster),
    ]
    warnings = []
    for instance, problem in found:
        entry = listed.paths[instance]
        # A preset serves many models, and need not have a use in each. Only a written entry's path ends in its index.
        if problem.path not in ("", "scope.target") or entry.endswith("]") or instance not in listed.instances:
            whole = located(problem, entry)
            path, message = one_line(whole.path, _MAX_PATH), one_line(whole.message, _MAX_MESSAGE)
            warnings.append(Problem(path, message, warning=True))
    warnings = list(dict.fromkeys(warnings))
    if len(warnings) > _MAX_WARNINGS:
        hidden = len(warnings) - _MAX_WARNINGS + 1
        warnings[-hidden:] = [Problem("spec", f"has {hidden} more warnings", warning=True)]
    return warnings


def _confirmed(raised: Raised, trial: Blueprint, ctx: Context) -> Iterator[tuple[PluginInstance, Problem]]:
    """Those that also hold once the chain has shaped the templates, since another plugin may add what is missing."""
    if raised and trial.chain.implementing("on_pod_create"):
        again: Raised = {}
        with suppress(HookError, ValidationError):
            shaped = replace(ctx, model_serving=_with_shaped_templates(trial, ctx))
            answers = trial.chain.validate_spec(shaped, only=raised)
            again = {instance: found for instance, found in answers if not isinstance(found, HookError)}
    else:
        again = raised
    for instance, found in again.items():
        # By message, as a plugin that adds a container moves the others' paths.
        repeated = {each.message for each in found}
        yield from ((instance, each) for each in raised[instance] if each.message in repeated)


def _with_shaped_templates(trial: Blueprint, ctx: Context) -> ModelServing:
    def shaped(role: str, worker: int) -> PodTemplate:
        pod = trial.pod(trial.pod_context(ctx.cluster, 0, role, 0, worker))
        return PodTemplate.model_validate(without_nulls(clone(pod)))

    spec, roles = ctx.model_serving.spec, []
    for role in spec.template.roles:
        workers = shaped(role.name, 1) if role.worker_replicas else role.worker_template
        roles.append(role.model_copy(update={"entry_template": shaped(role.name, 0), "worker_template": workers}))
    spec = spec.model_copy(update={"template": spec.template.model_copy(update={"roles": roles})})
    return ctx.model_serving.model_copy(update={"spec": spec})


def _empty_scopes(listed: ListedChain, serving: ModelServing) -> Iterator[tuple[PluginInstance, Problem]]:
    with_workers = [role.name for role in serving.spec.template.roles if role.worker_replicas]
    for instance in listed.instances:
        if instance.scope.target == "Worker" and not any(map(instance.scope.covers, with_workers)):
            yield instance, Problem("scope.target", "matches no pod, as no role in this scope has workers")


def _overridden(listed: ListedChain, trial: Blueprint, cluster: Cluster) -> Iterator[tuple[PluginInstance, Problem]]:
    """A default strategy is there to be overridden, so only listed ones count."""
    places = [
        (role.name, 0, worker)
        for role in (trial.roles.values() if set(trial.chain.strategies[1:]).intersection(listed.instances) else ())
        for worker in range(role.worker_replicas + 1 if role.replicas else 0)
    ]
    if not 0 < len(places) <= _MAX_TRIAL_PODS:
        return
    with suppress(HookError):
        pods = [trial.pod(trial.pod_context(cluster, 0, *place)) for place in places]
        for instance, first in trial.chain.overridden_strategies(pods, trial.group_context(cluster, 0)).items():
            if instance in listed.instances:
                yield instance, Problem("", f"makes no gang, as {first} is listed earlier and only one plugin can")
