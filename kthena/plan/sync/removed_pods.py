"""Keeps the roster up to date, and calls `on_pod_removed` for the pods in it that are gone."""

from collections.abc import Iterable, Mapping
from itertools import chain, count

from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP
from kthena.plan.actions import Effects, Write
from kthena.plan.context import PlanContext
from kthena.plan.listeners import Listeners
from kthena.plan.own_config_maps import store
from kthena.plan.plugin_view import has_passed, request_call
from kthena.state.pods import PodView, Trouble
from kthena.state.roster import Listed, Page, read_page

# Far below a ConfigMap's 1 MiB, since a page is written again whenever one of its pods changes.
_PAGE_BYTES = 128 * 1024


def sync_roster(ctx: PlanContext, effects: Effects) -> tuple[Mapping[str, Listed], list[Write]]:
    """The roster by uid as it should be, and the writes that store it."""
    prefix = names.roster_prefix(ctx.serving.name)
    views = {name: view for name, view in ctx.snapshot.world.children(CONFIG_MAP).items() if name.startswith(prefix)}
    listeners = Listeners.of(ctx)
    if listeners is None or not ctx.chain.implementing("on_pod_removed"):
        return {}, [Write("delete", CONFIG_MAP, name, uid=view.uid) for name, view in views.items() if ctx.valid]
    stored = {
        name: ctx.cache.value(name, view.resource_version, lambda _: read_page(view.body))  # noqa: B023
        for name, view in sorted(views.items())
    }
    unlisted, pages = {pod.uid: pod for pod in ctx.holdings.pods.values()}, {}
    seen: set[str] = set()
    for name, page in stored.items():
        for uid in page.damaged:
            effects.troubles.append(Trouble("RecordDamaged", f"ConfigMap {name}, data.{uid}: is not a pod's entry"))
        entries = (
            (uid, _updated(ctx, listeners, uid, listed, unlisted.pop(uid, None), effects))
            for uid, listed in page.pods.items()
            if uid not in seen
        )
        pages[name] = {uid: listed for uid, listed in entries if listed}
        seen.update(page.pods)
    unstored = (
        (uid, _updated(ctx, listeners, uid, listed, None, effects))
        for uid, listed in ctx.snapshot.outcomes.roster.items()
        if uid not in seen and uid not in unlisted
    )
    _add(pages, prefix, chain(unstored, ((uid, Listed.of(pod)) for uid, pod in unlisted.items())))
    writes = [
        store(ctx, name, {uid: listed.text for uid, listed in pods.items()})
        if pods
        else Write("delete", CONFIG_MAP, name, uid=views[name].uid)
        for name, pods in pages.items()
        if not pods or Page(pods) != stored.get(name)
    ]
    return {uid: listed for pods in pages.values() for uid, listed in pods.items()}, writes


def _updated(
    ctx: PlanContext, listeners: Listeners, uid: str, listed: Listed, pod: PodView | None, effects: Effects
) -> Listed | None:
    """`None` once the pod is gone and every hook has heard of it."""
    if pod is not None:
        # A pod may lose its address as it ends, and the last one that it had is the one to tell.
        has_moved = (pod.node, pod.ip) != (listed.node, listed.ip) and (pod.ip or not listed.ip)
        return Listed.of(pod) if has_moved else listed
    pending = [call for call in listeners.removal_calls(uid, listed) if not has_passed(ctx, call.id, effects)]
    for call in pending:
        request_call(ctx, call, effects)
    if pending and listed.name not in ctx.holdings.pods and _should_exist(ctx, listed.name):
        # It may only have lost the label that the cache selects on.
        effects.presumed_lost.append(listed.name)
    return listed if pending else None


def _should_exist(ctx: PlanContext, pod_name: str) -> bool:
    place = names.parse_pod_name(ctx.serving.name, pod_name)
    group = ctx.record.groups.get(place[0]) if place else None
    if place is None or group is None or group.teardown:
        return False
    return any((each.role, ordinal) == place[1:3] and not each.teardown for ordinal, each in group.replicas)


def _add(pages: dict[str, dict[str, Listed]], prefix: str, pods: Iterable[tuple[str, Listed | None]]) -> None:
    names_in_order = (f"{prefix}{number}" for number in count())
    page, size = dict[str, Listed](), _PAGE_BYTES
    for uid, listed in pods:
        if listed is None:
            continue
        while size >= _PAGE_BYTES:
            page = pages.setdefault(next(names_in_order), {})
            size = sum(len(each.text) for each in page.values())
        page[uid] = listed
        size += len(listed.text)
