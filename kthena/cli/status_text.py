"""One ModelServing as text: its trouble first, and whatever is healthy folded."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from rich.text import Text
from rich.tree import Tree

from kthena.cli.output import log_lines, printable, table_rows
from kthena.cli.screen import Line, Rank
from kthena.cli.status_view import Overview
from kthena.cli.troubles import SharedCause, Told, find_troubles, without_pod
from kthena.k8s.objects import Object
from kthena.k8s.times import format_time
from kthena.state.pods import PodView, log_tail
from kthena.state.record import PastFailure

_STYLES = dict.fromkeys(("Ready", "True", "Settled"), "green")
_STYLES |= dict.fromkeys(("Starting", "AwaitingHooks", "Unknown", "RollingOut", "ScalingUp", "ScalingDown"), "yellow")
_STYLES |= dict.fromkeys(("Paused", "Partitioned", "ScaleDownHeld", "Stopping", "Stopped"), "yellow")
_STYLES |= dict.fromkeys(("Terminating", "Draining", "Updating", "Leaving", "Rebuilding"), "magenta")
# The heading says what these do.
_QUIET = ("Available", "Progressing", "UpdateInProgress", "Reconciling", "Stalled")
# Enough of a kind to see a pattern. `-o json` has them all.
_EXAMPLES = 3
_LOG_LINES = 10
_DAY = 24 * 3600


def status_lines(overview: Overview) -> list[Line]:
    told = Told()
    troubles = find_troubles(overview.serving, overview.pods, told)
    return [
        *_heading(overview, told),
        *_section("Trouble", (line for each in troubles for line in _trouble(each))),
        *_section("Last failures", _failures(overview, troubles)),
        *_section("Groups", _groups(overview)),
        *_section("Conditions", _conditions(overview, told)),
    ]


def pod_tree(overview: Overview) -> Tree:
    """Every group, role replica and pod."""
    root = Tree(_text(f"{overview.namespace}/{overview.name}", None, overview.progress() + overview.time_left()))
    for group in overview.groups_json():
        branch = root.add(_text(group["name"], group["state"], _revision(group)))
        for role in group["roles"]:
            twig = branch.add(_role_text(role, group))
            for pod in role["pods"]:
                twig.add(_text(pod["name"], pod["state"], pod["node"] or "", pod["image"], pod["cause"] or ""))
    return root


def _text(name: str, state: str | None, *details: str) -> Text:
    line = Text(printable(name))
    if state is not None:
        line.append(f"  {printable(state)}", _STYLES.get(state, "red"))
    return line.append("".join(f"  {printable(detail)}" for detail in details if detail), "dim")


def _section(title: str, lines: Iterable[Line]) -> Iterator[Line]:
    if body := [line._replace(indent=line.indent + 2) for line in lines]:
        yield Line(Text(), Rank.DETAIL)
        yield Line(Text(title, "bold"), min(line.rank for line in body))
        yield from body


def _some(items: Sequence[str]) -> str:
    more = len(items) - _EXAMPLES
    return ", ".join(items[:_EXAMPLES]) + f" and {more} more" * (more > 0)


def _heading(overview: Overview, told: Told) -> Iterator[Line]:
    title = _text(f"{overview.namespace}/{overview.name}", overview.state)
    yield Line(title.append(printable(f"  {overview.progress()}{overview.time_left()}")), Rank.VITAL)
    if not overview.spec_seen:
        yield Line(Text("The controller has not seen the last edit; is it running?", "yellow"), Rank.VITAL)
    if waiting := told.news_in(overview.waiting):
        yield Line(Text(printable(waiting)), Rank.USEFUL)
    devices = ", ".join(f"{count} {name}" for name, count in overview.devices().items())
    facts = f"Images: {_some(overview.images())}" + f"  Devices: {devices}" * bool(devices)
    yield Line(Text(printable(facts), "dim"), Rank.DETAIL)


def _trouble(trouble: SharedCause) -> Iterator[Line]:
    yield Line(Text.assemble((printable(trouble.reason), "red"), "  ", printable(trouble.message)), Rank.VITAL)
    if trouble.pods:
        yield Line(Text(printable(_some([_placed(pod) for pod in trouble.pods]))), Rank.VITAL, 2)
        yield from _log(_first_tail(trouble), Rank.USEFUL)


def _placed(pod: PodView) -> str:
    return f"{pod.name} on {pod.node}" if pod.node else pod.name


def _first_tail(trouble: SharedCause) -> str:
    return next(filter(None, (log_tail(pod) for pod in trouble.pods if pod.down or pod.restarted or pod.finished)), "")


def _log(tail: str, rank: Rank) -> Iterator[Line]:
    lines = log_lines(tail)[-_LOG_LINES:]
    for number, line in enumerate(lines):
        is_last_words = number >= len(lines) - _EXAMPLES
        yield Line(Text.assemble(("| ", "dim"), line.expandtabs()), rank if is_last_words else Rank.EXTRA, 2)


def _failures(overview: Overview, troubles: Sequence[SharedCause]) -> Iterator[Line]:
    failures = overview.record.failures[::-1]
    if not failures:
        return
    pods = {pod.uid: pod for pod in overview.pods}
    rows = [
        (
            _when(each.at, overview.now),
            each.pod,
            each.node or "-",
            each.reason,
            each.rebuilds,
            # Only a pod's newest failure can still be waiting for a rebuild.
            _next_try(each, pods.pop(each.uid, None), overview.now),
        )
        for each in failures
    ]
    head, *body = table_rows([("TIME", "POD", "NODE", "REASON", "REBUILDS", "NEXT TRY"), *rows])
    yield Line(Text(head, "dim"), Rank.USEFUL, wraps=False)
    messages, logs = {each.message for each in troubles}, {_first_tail(each) for each in troubles}
    for number, (failure, row) in enumerate(zip(failures, body, strict=True)):
        rank = Rank.DETAIL if number else Rank.USEFUL
        yield Line(Text(row), rank, wraps=False)
        message = without_pod(failure.message, failure.pod)
        is_new = message not in messages and failure.reason != "PodLost"
        if is_new:
            yield Line(Text(printable(message)), rank, 2)
        # The record keeps less of a log than the pod does.
        if (is_new or number == 0) and not any(each.endswith(failure.log) for each in logs):
            yield from _log(failure.log, rank)
        messages.add(message)
        logs.add(failure.log)


def _when(at: int, now: float) -> str:
    stamp = format_time(at)
    return stamp.partition("T")[2] if now - at < _DAY else stamp


def _next_try(failure: PastFailure, pod: PodView | None, now: float) -> str:
    if pod is None or pod.ready or pod.terminating:
        return "-"
    if failure.next_try is None:
        return "held"
    return f"in {round(failure.next_try - now)} s" if failure.next_try > now else "due"


def _groups(overview: Overview) -> Iterator[Line]:
    alike: dict[tuple[str, str], list[Object]] = {}
    for group in overview.groups_json():
        alike.setdefault((group["state"], _revision(group)), []).append(group)
    order = sorted(alike, key=lambda key: (key[0] == "Ready", key[0] in _STYLES))
    for state, revision in order:
        groups = alike[state, revision]
        open_ones = [each for each in groups if _unsettled(each)][:_EXAMPLES]
        for group in open_ones:
            is_first = group is open_ones[0]
            yield Line(_text(group["name"], state, revision), Rank.USEFUL if is_first else Rank.DETAIL, wraps=False)
            yield from _roles(group, Rank.DETAIL if is_first else Rank.EXTRA)
        if folded := [each for each in groups if each not in open_ones]:
            pods = [pod for group in folded for role in group["roles"] for pod in role["pods"]]
            counts = f"{_count(len(folded), 'group')}, {_count(len(pods), 'pod')}"
            images = _some(list(dict.fromkeys(pod["image"] for pod in pods)))
            yield Line(_text(_ranges([each["name"] for each in folded]), state, counts, revision, images), Rank.USEFUL)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _revision(group: Object) -> str:
    return f"revision {group['revision']}" + (" (surge)" if group["surge"] else "")


def _unsettled(group: Object) -> list[Object]:
    return [each for each in group["roles"] if each["state"] != "Ready" or each["revision"] != group["revision"]]


def _role_text(role: Object, group: Object) -> Text:
    return _text(role["id"], role["state"], f"revision {role['revision']}" * (role["revision"] != group["revision"]))


def _roles(group: Object, rank: Rank) -> Iterator[Line]:
    open_ones = sorted(_unsettled(group), key=lambda role: role["state"] in _STYLES)[:_EXAMPLES]
    for role in open_ones:
        yield Line(_role_text(role, group), rank, 2, wraps=False)
        pods = sorted(role["pods"], key=lambda pod: (pod["state"] == "Ready", pod["state"] in _STYLES))
        for pod in pods[:_EXAMPLES]:
            yield Line(_text(pod["name"], pod["state"], pod["node"] or "", pod["image"]), rank, 4, wraps=False)
        if len(pods) > _EXAMPLES:
            yield Line(Text(f"and {len(pods) - _EXAMPLES} more", "dim"), rank, 4)
    folded: dict[str, list[str]] = {}
    for role in group["roles"]:
        if role not in open_ones:
            folded.setdefault(role["state"], []).append(role["id"])
    for state, ids in folded.items():
        yield Line(_text(_ranges(ids), state), rank, 2)


def _ranges(names: Sequence[str]) -> str:
    """`llm-0..2, llm-7`, from names that end in rising ordinals."""
    parts = [name.rpartition("-") for name in names]
    runs = groupby(enumerate(parts), key=lambda pair: (pair[1][0], int(pair[1][2]) - pair[0]))
    spans = [[part for _, part in run] for _, run in runs]
    shown = ["".join(span[0]) + f"..{span[-1][2]}" * (len(span) > 1) for span in spans]
    return ", ".join(shown[: 2 * _EXAMPLES]) + ", ..." * (len(shown) > 2 * _EXAMPLES)


def _conditions(overview: Overview, told: Told) -> Iterator[Line]:
    conditions = {each["type"]: each for each in overview.status.get("conditions", ()) if each["type"] not in _QUIET}
    parents = overview.record.parents | dict.fromkeys(("SpecValid", "WorkloadsReady", "RouterReady"), "Ready")
    unmet = {name: each for name, each in conditions.items() if each["status"] != "True"}

    def below(parent: str | None, indent: int) -> Iterator[Line]:
        for name, each in unmet.items():
            own = parents.get(name, "WorkloadsReady" if name.endswith("RoleReady") else None)
            if (own if own in unmet else None) == parent:
                # A parent copies its child's message, which belongs with the child.
                children = list(below(name, indent + 2))
                cause = ": ".join(filter(None, (each.get("reason"), told.news_in(each.get("message", "")))))
                yield Line(_text(name, each["status"], cause), Rank.DETAIL, indent)
                yield from children

    yield from below(None, 0)
    if met := [name for name in conditions if name not in unmet]:
        yield Line(_text(", ".join(met), "True"), Rank.EXTRA)
