"""Which pods and containers `kthena logs` reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kthena.api import names
from kthena.api.problems import UserError, suggest
from kthena.cli.status_view import Overview
from kthena.cli.troubles import without_pod
from kthena.k8s.objects import Object
from kthena.k8s.pods import container_statuses
from kthena.state.pods import PodView
from kthena.state.record import PastFailure

_DEFAULT_CONTAINER = "kubectl.kubernetes.io/default-container"


class Source(NamedTuple):
    pod: PodView
    container: str
    run: int | None
    """Which of the container's runs the kubelet would serve, or `None` if there is none."""

    @property
    def label(self) -> str:
        return f"{self.pod.name}/{self.container}"

    @property
    def why_none(self) -> str:
        cause = self.pod.cause
        why = f" ({cause.reason}: {without_pod(cause.message, self.pod.name)})" if cause else ""
        return f"{self.label} has not started{why}"


@dataclass(frozen=True)
class Selection:
    roles: Sequence[str] = ()
    groups: Sequence[str] = ()
    failing: bool = False
    container: str | None = None
    previous: bool = False

    def check(self, overview: Overview) -> None:
        """Refuses a role, a group or a container that there is not."""
        pods = overview.pods
        roles = {each["name"] for each in overview.written_roles}
        roles |= {pod.place[1] for pod in pods if pod.place}
        for role in set(self.roles) - roles:
            raise UserError(f"{overview.name} has no role {role!r}" + suggest(role, roles))
        groups = [names.group_name(overview.name, each.ordinal) for each in overview.groups]
        for group in self.groups:
            if self._group_name(overview, group) not in groups:
                known = f"; it has {', '.join(groups)}" if 0 < len(groups) <= 24 else ""
                raise UserError(f"{overview.name} has no group {group!r}{known}")
        if self.container is not None:
            chosen = (pod for pod in pods if self._covers(overview, pod.name))
            containers = {name for pod in chosen for name in _containers(pod.body)}
            if containers and self.container not in containers:
                hint = suggest(self.container, containers)
                raise UserError(f"those pods have no container {self.container!r}{hint}")

    def sources(self, overview: Overview) -> list[Source]:
        found = []
        for pod in overview.staying_pods:
            if self._covers(overview, pod.name) and (pod.cause or not self.failing):
                body = pod.body
                container = self.container or _telling_container(body, previous=self.previous)
                if container in _containers(body):
                    status = next((each for each in container_statuses(body) if each["name"] == container), {})
                    found.append(Source(pod, container, _run(status, previous=self.previous)))
        return found

    def kept_failure(self, overview: Overview) -> PastFailure | None:
        """The newest failure with a log that the record has kept. A rebuild deletes the rest along with the pod."""
        wanted = (each for each in reversed(overview.record.failures) if each.log and self._covers(overview, each.pod))
        named = (each for each in wanted if self.container is None or f"container {self.container} " in each.message)
        return next(named, None) if self.failing or self.previous else None

    def _covers(self, overview: Overview, pod: str) -> bool:
        if (place := names.parse_pod_name(overview.name, pod)) is None:
            return False
        groups = [self._group_name(overview, each) for each in self.groups]
        in_group = not groups or names.group_name(overview.name, place[0]) in groups
        return in_group and (not self.roles or place[1] in self.roles)

    @staticmethod
    def _group_name(overview: Overview, written: str) -> str:
        return f"{overview.name}-{written}" if written.isdecimal() else written


def _containers(pod: Object) -> list[str]:
    return [each["name"] for each in (*pod["spec"]["containers"], *pod["spec"].get("initContainers", ()))]


def _telling_container(pod: Object, *, previous: bool) -> str:
    """The one that has failed, or else that holds the pod up, or else the one that kubectl would take."""
    default = pod["metadata"].get("annotations", {}).get(_DEFAULT_CONTAINER)
    default = default if default in _containers(pod) else _containers(pod)[0]
    statuses = sorted(container_statuses(pod), key=lambda each: each["name"] != default)
    unready = [each for each in statuses if not each.get("ready")]
    candidates = (
        *(each for each in unready if each.get("lastState") or _state(each, "terminated").get("exitCode")),
        *(each for each in statuses if previous and each.get("lastState")),
        *(each for each in unready if "running" in each.get("state", {})),
    )
    return str(candidates[0]["name"] if candidates else default)


def _state(status: Object, name: str) -> Object:
    found: Object = status.get("state", {}).get(name) or {}
    return found


def _run(status: Object, *, previous: bool) -> int | None:
    has_run = status.get("lastState") or (not previous and status.get("state", {}).keys() & {"running", "terminated"})
    return status.get("restartCount", 0) if has_run else None
