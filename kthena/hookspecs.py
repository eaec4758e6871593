"""Every hook: the contract between the core and its plugins.

An implementation takes only the arguments that it needs. Hooks return data and the core does the writing.

Unless a hook says that it may do I/O, it is pure: it runs in the controller and in the offline commands, any number
of times, and must not block. Its result may be remembered until the ModelServing or something read through
`ctx.cluster` changes.

An exception or a result of the wrong type is shown on the ModelServing with the plugin, the hook and the cause, and
the call is retried with back-off. Each hook below says what waits meanwhile.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import pluggy

from kthena.api.models import PluginEntry
from kthena.api.problems import Problem
from kthena.plugins.base import PROJECT
from kthena.plugins.contexts import Context, GroupContext, PodContext, RoleContext, ServingContext
from kthena.plugins.nodes import NodeFailure
from kthena.plugins.results import Condition, Event, Gang, Pod
from kthena.plugins.roles import Pace, Start
from kthena.plugins.routing import Drain, Picker, Route
from kthena.plugins.steering import Check, Rollout, Step
from kthena.plugins.translation import SourceStatus, Translation

hookspec = pluggy.HookspecMarker(PROJECT)

# The spec


@hookspec
def expand_chain(rest: Sequence[PluginEntry], ctx: Context) -> Iterable[PluginEntry] | None:
    """Rewrites the entries of `spec.plugins` that follow this one, before their config is read.

    The last such plugin is called first. A revision stores the result, without the entries that expanded it.
    A failure makes the spec invalid.
    """


@hookspec
def validate_spec(ctx: Context) -> Iterable[Problem] | None:
    """Says what is wrong with the live spec, in the controller and in `kthena validate`.

    A path that starts with `config` is taken as this plugin's own. All plugins' problems are shown together.
    While there is one, or this hook fails, nothing scales or rolls, and existing groups keep healing.

    A `Problem` with `warning=True` leaves the spec valid. A hook that has warned is called again with the shaped pods
    as the templates, and only the messages that it repeats are shown.
    """


@hookspec(firstresult=True)
def revision_hash(data: bytes) -> str | None:
    """Gives a label for a new revision, from its canonical JSON. The first answer in the chain wins.

    The label is at most 50 of `a-z`, `0-9` and `-`. It names a revision and never decides equality: the core adds a
    suffix on a collision. A failure holds back the rollout.
    """


# Pods


@hookspec
def on_pod_create(pod: Pod, ctx: PodContext) -> None:
    """Changes the pod in place, in chain order. It must be deterministic and cannot read the cluster.

    It also runs offline and for old revisions. Changing the pod's name, namespace, owner or identity labels is a
    failure. After a failure, no pod of that group is created.
    """


@hookspec(firstresult=True)
def podgroup_strategy(
    pods: Sequence[Pod], ctx: GroupContext, added: Collection[str], held: Sequence[Pod], from_scratch: bool
) -> Gang | None:
    """Says how a group is scheduled as a gang. The first answer in the chain wins.

    `pods` are the group's pods in the plugin's roles, after `on_pod_create`; do not change them. The gang's objects
    exist before its pods. After a failure, no pod of that group is created.

    The gang must not wait for the role ids in `added`: they have joined a running group, and have yet to find nodes.
    Nor for `held`: the pods that `hold_pod` keeps back, which are not among `pods`. `from_scratch` is true while some
    are held and the group has no pod at all, so that a gang whose members are fixed can be formed anew.
    """


@hookspec(firstresult=True)
def hold_pod(start: Start, ctx: PodContext) -> str | None:
    """Keeps a pod from being made for now, by saying what it waits for, such as `prefill to serve`.

    It is asked whenever the pod is due, also in a rebuild, and never about a pod that exists. A failure holds the pod.
    """


@hookspec(firstresult=True)
def update_in_place(ctx: RoleContext) -> float | None:
    """Lets a role replica keep its pods when an edit changes only their images, by giving a time limit in seconds.

    The first answer in the chain wins. Pods that do not run the new images by then are replaced, and so are all after
    a failure of this hook. `ctx` has the revision that the replica moves to.
    """


@hookspec
def on_pod_ready(pod: Pod, ctx: PodContext) -> Any:
    """Acts on a pod that became ready. It may be `def` or `async def`, and may do I/O.

    It runs in a thread with a time limit, at least once for each pod uid, and on one pod in chain order: a hook
    starts when the earlier ones have succeeded. The pod counts as available only after they all have.
    """


@hookspec
def on_pod_drain(pod: Pod, ctx: PodContext) -> Any:
    """Acts on a ready pod before a planned stop. It may be `def` or `async def`, and may do I/O.

    It runs in a thread, perhaps more than once, when the pod has been out of traffic for the route's drain time. On one
    pod the hooks run in chain order: the next starts when this one has returned, or at this one's deadline.
    Until then a failure is retried. The unit is stopped once all its pods are through. If it is taken back instead,
    its ready hooks run again.
    """


@hookspec
def on_pod_removed(pod: Pod, ctx: Context) -> Any:
    """Acts on a pod that is gone, for whatever reason. It may be `def` or `async def`, and may do I/O.

    It runs in a thread with a time limit, until it succeeds: at least once for each pod uid that the controller has
    seen, even if the pod went while the controller was down. It delays nothing. `pod` has only `metadata.name`,
    `namespace`, `uid` and `labels`, `spec.nodeName` and `status.podIP`; the last two are empty if it never had them.
    When the ModelServing itself is deleted, each pod gets one try.
    """


@hookspec
def deletion_cost(pods: Sequence[Pod], ctx: GroupContext) -> int | None:
    """Scores the live pods of one group, or of one role replica (`ctx` is then a `RoleContext`), for a scale-down.

    The chain's answers are summed, and among equally ready units the lowest goes first. A failure postpones the
    scale-down.
    """


# Nodes


@hookspec
def avoid_nodes(failures: Sequence[NodeFailure], ctx: PodContext) -> Iterable[str] | None:
    """Names nodes that a pod which is about to be made should keep off, if it fits elsewhere.

    `failures` are the ModelServing's last 64, oldest first, from while the chain has had this hook. The answers become
    a preferred node affinity, which is no part of the revision. After a failure the pod is made all the same.
    """


@hookspec(firstresult=True)
def abandon_after(pod: Pod, ctx: PodContext) -> float | None:
    """Says for how many seconds past its deletion deadline a terminating pod is waited for. `None` is for ever.

    Its unit is then left behind, and a stand-in starts under another ordinal. The pod is never force-deleted. The first
    answer in the chain wins. After a failure, the wait goes on.
    """


# Roles


@hookspec
def role_replicas(totals: Mapping[str, int], ctx: Context) -> Mapping[str, int] | None:
    """Says how many replicas some roles should have over all groups, in place of the spec's count in each.

    `totals` has every role: as another plugin answers, else as last answered, else as the spec says. The core
    spreads each answer over the groups, within `minRoleReplicas` and its limits. Each group keeps one replica, and a
    role that the spec gives none gets none. After a failure, the last answers stand.
    """


@hookspec(firstresult=True)
def pin_replica(ctx: RoleContext) -> str | None:
    """Keeps a scale-down of its role from removing this role replica, by saying why. A failure postpones it."""


# Companion objects
#
# The core creates them, repairs them, and deletes them once no hook returns them, unless they went through `retain`.
# Their kinds must be in the plugin's `writes`. While a hook fails, what it returned before is left as it is.


@hookspec
def serving_companions(ctx: ServingContext) -> Iterable[dict[str, Any]] | None:
    """Returns the objects that the ModelServing needs once, or once for each revision in `ctx.groups`.

    It is called on every pass, with the live config, while the spec is valid and not stopped. A plugin that shaped a
    revision which is still in use is also asked with the config that it had then.
    """


@hookspec
def group_companions(ctx: GroupContext) -> Iterable[dict[str, Any]] | None:
    """Returns the objects that one group needs. They are deleted and made again with the group."""


@hookspec
def role_companions(ctx: RoleContext) -> Iterable[dict[str, Any]] | None:
    """Returns the objects that one role replica needs. They are deleted and made again with it."""


@hookspec(firstresult=True)
def simulate_status(obj: dict[str, Any]) -> dict[str, Any] | None:
    """Gives the status that a companion has once it is up, for the offline commands and `kthena.testing`.

    `obj` is new or has a new spec, and is of a kind in the plugin's `writes`. It may be another plugin's. The first
    answer in the chain wins. The controller never calls this hook, and a failure ends the simulation.
    """


# Routing
#
# The first two run when a hook calls `ctx.routes()` or `ctx.picker()`, with that hook's type of context, and their
# failure ends that hook too. Backends matter only with a `ServingContext`; with any other, leave them out and read no
# objects.


@hookspec
def describe_route(ctx: Context) -> Route | None:
    """Tells pickers about this plugin's route. It must not call `ctx.picker()`, since pickers ask for routes."""


@hookspec(firstresult=True)
def describe_picker(ctx: Context) -> Picker | None:
    """Tells routes where to send the requests that this plugin picks pods for. The first answer in the chain wins."""


@hookspec
def drain_traffic(ctx: ServingContext) -> Drain | None:
    """Says what this plugin's route needs before pods are stopped. It is called while some unit is about to stop.

    In `ctx.groups` those units no longer count as serving. Of several answers the longest time counts, and any wait.
    A plugin that sets `routes_traffic` and lacks this hook, or whose hook fails, gets the default `Drain`.
    """


# Rollouts


@hookspec
def steer_rollout(rollout: Rollout, ctx: ServingContext) -> Step | None:
    """Says how many groups each revision should have now, in place of the core's own scaling and rolling of groups.

    The first answer in the chain wins. It is called on every pass while the spec is valid and rolls by group. The
    core chooses which groups go, and never lets a step touch a protected group or mix templates. After a failure,
    groups are neither added nor removed.
    """


@hookspec
def pace_roles(ctx: ServingContext) -> Pace | None:
    """Limits a `RoleRollingUpdate` over all groups, going by `ctx.roles`. Of several answers, the lowest limits count.

    It is called on every pass until no outdated or surge replica is left. After a failure, only unready ones go.
    """


@hookspec
def check_rollout(revision: str, ctx: ServingContext) -> Check:
    """Judges the revision that is rolling out, while a step asks for checks. It may be `async def`, and may do I/O.

    It runs in a thread with a time limit, and again every few seconds. A failure counts as undecided.
    """


# Status


@hookspec
def status_conditions(ctx: ServingContext) -> Iterable[Condition] | None:
    """Returns conditions for the ModelServing's status. One that is no longer returned is removed.

    Of several with one type the worst status stands, with their messages joined.
    It is called on every pass, also while the spec is invalid or stopped. A failure makes `Ready` Unknown.
    """


@hookspec
def on_event(event: Event, ctx: Context) -> Any:
    """Hears each event that the controller records on the ModelServing. It may be `async def`, and may do I/O.

    It runs in a thread with a time limit, one event after another. It is best effort: it delays nothing, a failure is
    only logged, and events are dropped if it falls far behind or the controller stops.
    """


# Other kinds. These are called on a plugin that declares `translates`, with no config and outside any chain.


@hookspec(firstresult=True)
def translate(source: dict[str, Any], live: bool, current: dict[str, Any] | None) -> Translation:
    """Gives the ModelServing for an object of that kind.

    `live` is false in `kthena convert`, where no server has checked the object. `current` is the ModelServing that it
    already owns, if any. pydantic's `ValidationError` is shown field by field, as the source's fault. After a failure,
    the ModelServing stays as it is.
    """


@hookspec(firstresult=True)
def translate_status(source: dict[str, Any], serving: dict[str, Any]) -> SourceStatus:
    """Gives the object's status. It is called only while the ModelServing's status is about its present spec."""


@hookspec
def translate_references(obj: dict[str, Any], names: Collection[str]) -> Iterable[Problem] | None:
    """In `kthena convert`, edits a document so that what meant the objects in `names` means their ModelServings.

    It is called for each document that is printed, the new ModelServings included. It returns notes for the user.
    """
