"""Assesses a group by its own revisions: how big it is, whether it can serve, and whether it is up to date."""

from collections.abc import Collection, Iterator, Mapping, Sequence

from kthena.plan.context import PlanContext
from kthena.plan.units import Fleet, Group, Replica
from kthena.revisions.equality import Comparison
from kthena.state.observed_units import ObservedGroup, ObservedReplica
from kthena.state.pods import PodView, Trouble
from kthena.state.record import GroupRecord, Teardown

# GROUP_SIZE is read from a pod, which anyone in the namespace can write.
_MAX_UNSEEN_WORKERS = 1024


def assess_group(ctx: PlanContext, observed: ObservedGroup) -> Group:
    record = observed.record
    standing = record.teardown is None
    stays = standing and not record.draining
    replicas = [_assess_replica(ctx, each, record.teardown) for each in observed.replicas]
    if (records := tuple((each.ordinal, each.record) for each in replicas)) != record.replicas:
        observed = observed._replace(record=record._replace(replicas=records))
    by_role: dict[str, list[Replica]] = {}
    abandoned: dict[str, list[Replica]] = {}
    for replica in replicas:
        (abandoned if replica.record.abandoned else by_role).setdefault(replica.role, []).append(replica)
    data = ctx.revisions.data(record.revision)
    own_roles = [*dict.fromkeys([*(data.roles if data else ()), *by_role, *abandoned])]
    roles = {
        role: Fleet(
            by_role.get(role, ()), ctx.role_budget(role, desired), (observed.ordinal, role), abandoned.get(role, ())
        )
        for role, desired in _wanted(ctx, dict(record.shares), own_roles, by_role).items()
    }
    wanted = {role: fleet for role, fleet in roles.items() if fleet.budget.desired}
    had = observed.needed_roles
    needed = [fleet for role, fleet in wanted.items() if role in had] or wanted.values()
    unready = [fleet for fleet in needed if not any(each.ready for each in fleet.units)]
    behind = [fleet for role, fleet in wanted.items() if role in had and role not in ctx.front_roles]
    is_hollow = stays and bool(ctx.front_roles) and not all(any(map(_gets_requests, x.units)) for x in behind)
    comparison, outdated = _compare_group(ctx, record, replicas, own_roles)
    up = [each for each in replicas if standing and each.teardown is None]
    labelled = (pod.revision for each in replicas for pod in each.pods.values() if pod.revision)
    return Group(
        ordinal=observed.ordinal,
        revision=record.revision,
        surge=record.surge,
        teardown=record.teardown,
        leaving=record.teardown is Teardown.REMOVE,
        position=observed.ordinal if record.position is None else record.position,
        draining=record.draining,
        has_drain=record.draining or any(each.draining for each in replicas),
        in_traffic=any(each.in_traffic for each in replicas),
        ready=standing and not unready,
        can_serve=standing and all(any(each.available for each in fleet.units) for fleet in needed),
        serving=stays and all(any(each.serving for each in fleet.units) for fleet in needed),
        available=standing
        and all(sum(each.available for each in fleet.units) >= fleet.budget.desired for fleet in wanted.values()),
        complete=standing
        and all(sum(each.ready for each in fleet.units) >= fleet.budget.desired for fleet in wanted.values()),
        failed=any(each.failed for fleet in unready for each in fleet.units),
        comparison=comparison,
        outdated=outdated,
        observed=observed,
        replicas=replicas,
        roles=roles,
        revisions=frozenset((record.revision, *(each.revision for each in replicas), *labelled)),
        available_roles=tuple(each.role for each in up if each.available),
        up_to_date=sum(x.available and (not x.outdated or x.ordinal in roles[x.role].protected) for x in up),
        surplus=len(replicas) > sum(fleet.budget.desired for fleet in wanted.values()),
        causes=tuple(cause for each in up for cause in each.causes),
        hollow=is_hollow,
        joining=ctx.routed and stays and not is_hollow and any(x.serving and not x.in_traffic for x in replicas),
        unmade=sum(len(each.missing) for each in replicas if standing and not each.record.whole),
        updating=any(each.teardown is Teardown.UPDATE for each in replicas),
        replica_states={each.id: _upstream_state(each, group_stands=standing) for each in replicas},
    )


def _gets_requests(replica: Replica) -> bool:
    """A drain keeps the serving label on while it waits for the route."""
    return replica.serving or (replica.available and replica.in_traffic and replica.record.held_since is not None)


def is_due_for_restart(ctx: PlanContext, role: str, pods: Mapping[int, PodView]) -> bool:
    asked = ctx.restart_times.get(role)
    # The stamp settles it where the clocks cannot: within one second, or with the API server's running behind.
    return asked is not None and any(pod.created <= asked and pod.restart_stamp < asked for pod in pods.values())


def _wanted(
    ctx: PlanContext, shares: Mapping[str, int], own_roles: Sequence[str], by_role: Mapping[str, Sequence[Replica]]
) -> dict[str, int]:
    roles = ctx.spec.template.roles if ctx.valid else ()
    in_spec = {role.name: shares.get(role.name) or ctx.even_share(role) for role in roles}
    if ctx.roles_follow_spec:
        return in_spec | {role: 0 for role in own_roles if role not in in_spec}
    wanted = {role: desired for role, desired in in_spec.items() if role in own_roles}
    for role in own_roles:
        # The spec has dropped this role or cannot be trusted, so the group keeps what it has.
        has = sum(not (each.surge or each.leaving) for each in by_role.get(role, ()))
        wanted.setdefault(role, has if by_role else ctx.revisions.counts.get(role, 1))
    return wanted


def _compare_group(
    ctx: PlanContext, record: GroupRecord, replicas: Sequence[Replica], own_roles: Collection[str]
) -> tuple[Comparison, bool]:
    staying = [each for each in replicas if not each.leaving]
    # A replica that is on its way to the update revision no longer holds its group back.
    settled = [each for each in staying if each.teardown is not Teardown.UPDATE or record.revision != ctx.update]
    lacks_role = ctx.valid and any(role.replicas and role.name not in own_roles for role in ctx.spec.template.roles)
    comparison = (
        Comparison.REPLACE if lacks_role else max((each.comparison for each in settled), default=Comparison.SAME)
    )
    has_outdated = any(each.outdated for each in staying if each.teardown is not Teardown.UPDATE)
    return comparison, comparison is Comparison.REPLACE or has_outdated


def _assess_replica(ctx: PlanContext, observed: ObservedReplica, group_teardown: Teardown | None) -> Replica:
    ordinal, record, pods = observed
    data = ctx.revisions.data(record.revision)
    shape = data.roles.get(record.role) if data else None
    size = shape.worker_replicas + 1 if shape else _size_from_pods(pods)
    missing = tuple(worker for worker in range(size) if worker not in pods)
    if not (missing or record.whole):
        record = record._replace(whole=True)
    if (record.added or record.founding) and not missing and all(pod.node or pod.ready for pod in pods.values()):
        record = record._replace(added=False, founding=False)
    teardown = group_teardown or record.teardown
    ready = teardown is None and not missing and all(pod.ready for pod in pods.values())
    available = ready and not _awaits_hooks(ctx, observed)
    if available and record.newcomer:
        record = record._replace(newcomer=False)
    causes = () if ready else tuple(_causes(observed))
    labels = {record.revision, *(pod.revision or record.revision for pod in pods.values())}
    comparison = max(ctx.revisions.compare(label, record.role) for label in labels)
    is_updating = teardown is Teardown.UPDATE and record.teardown in (None, Teardown.UPDATE)
    damaged = bool(missing) or any(pod.terminating for pod in pods.values())
    beyond_repair = damaged and not ctx.revisions.can_render(record.revision, record.role)
    return Replica(
        ordinal=ordinal,
        revision=record.revision,
        surge=record.surge,
        teardown=record.teardown,
        leaving=record.teardown is Teardown.REMOVE,
        position=ordinal if record.position is None else record.position,
        draining=record.draining,
        has_drain=record.draining,
        in_traffic=any(pod.serving is not None and not pod.terminating for pod in pods.values()),
        ready=ready,
        can_serve=available,
        serving=available and not record.draining,
        available=available,
        complete=ready,
        failed=bool(causes),
        comparison=comparison,
        outdated=comparison is Comparison.REPLACE or beyond_repair or is_due_for_restart(ctx, record.role, pods),
        role=record.role,
        record=record,
        pods=pods,
        missing=missing,
        size=size,
        causes=causes,
        moves_to=record.in_place[0] if record.in_place and is_updating else None,
    )


def _causes(replica: ObservedReplica) -> Iterator[Trouble]:
    """A restart that a pod has recovered from is no cause."""
    for worker, pod in replica.pods.items():
        if pod.cause and (pod.down or pod.finished or (worker, pod.restarts) not in replica.record.health.forgiven):
            yield pod.cause


def _size_from_pods(pods: Mapping[int, PodView]) -> int:
    """The size of a replica whose revision is missing, which its pods were told when they were made."""
    for pod in pods.values():
        for variable in pod.body["spec"]["containers"][0].get("env", ()):
            if variable["name"] == "GROUP_SIZE" and variable.get("value", "").isdecimal():
                return min(int(variable["value"]), max(pods) + _MAX_UNSEEN_WORKERS)
    return max(pods, default=0) + 1


def _awaits_hooks(ctx: PlanContext, replica: ObservedReplica) -> bool:
    """A hook that has left the chain is no longer waited for."""
    for worker, pod in replica.pods.items():
        pending = pod.hooks_required and pod.hooks_required - pod.hooks_done
        blueprint = ctx.revisions.blueprint(replica.record.revision) if pending else None
        hooks = blueprint.chain.ready_hooks(replica.record.role, entry=worker == 0) if blueprint else ()
        if any(key in pending for key, _ in hooks):
            return True
    return False


def _upstream_state(replica: Replica, *, group_stands: bool) -> str:
    is_going = (replica.teardown or not group_stands) and not replica.moves_to
    return "Deleting" if is_going else "Running" if replica.available else "Creating"
