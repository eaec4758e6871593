from collections.abc import Collection, Iterator
from typing import Any

from pydantic import Field

from kthena import Plugin, Pod, PodContext, Problem, SourceStatus, Translation, hookimpl
from plugins_builtin.leaderworkerset import pods, references, spec, status, take_over
from plugins_builtin.leaderworkerset.api import LEADER_WORKER_SET, LeaderWorkerSet


class LeaderWorkerSets(Plugin):
    """Translates LeaderWorkerSets, and gives pods their `LWS_*` variables and exclusive placement."""

    translates = LEADER_WORKER_SET
    listed_once = True

    exclusive_topology: str | None = Field(None, min_length=1)
    """A node label. Each group gets one value of it to itself."""

    @hookimpl
    def on_pod_create(self, pod: Pod, ctx: PodContext) -> None:
        pods.shape(pod, ctx, self.exclusive_topology)

    @hookimpl
    def translate(self, source: dict[str, Any], live: bool, current: dict[str, Any] | None) -> Translation:
        translation = spec.translate(LeaderWorkerSet.model_validate(source), live=live)
        return take_over.keeping_pods(translation, source, current) if live else translation

    @hookimpl
    def translate_status(self, serving: dict[str, Any]) -> SourceStatus:
        return status.report(serving)

    @hookimpl
    def translate_references(self, obj: dict[str, Any], names: Collection[str]) -> Iterator[Problem]:
        return references.redirect(obj, names)
