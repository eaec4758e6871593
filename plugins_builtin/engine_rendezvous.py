from pydantic import Field

from kthena import InvalidSpecError, Label, Plugin, Pod, PodContext, container, hookimpl
from plugins_builtin.engines import flags
from plugins_builtin.engines.command import API_SERVER_MODULE, Container, not_found, starts_ray
from plugins_builtin.engines.flags import Engine
from plugins_builtin.engines.layout import Layout
from plugins_builtin.routing.roles import picker_skips_workers

_ENTRY = "$(ENTRY_ADDRESS)"
# vLLM's own defaults. SGLang has none, and also takes the next few ports.
_MASTER_PORT, _DATA_PORT, _SGLANG_PORT = 29501, 29550, 20000

Wanted = dict[str, int | str | None]
"""Flags and their values. A switch has `None`."""


class EngineRendezvous(Plugin):
    """Adds vLLM's or SGLang's multi-node flags, so that one template serves the entry pod and its workers."""

    container: str | None = None
    """The engine container. The first one by default."""
    engine: Engine | None = None
    """The engine whose flags the container's arguments are, when an entrypoint or a wrapper hides the command."""
    port: int | None = Field(default=None, ge=1, le=65535, strict=True)
    """Where the entry pod awaits its workers. 29501 for vLLM, 29550 for its data parallelism, 20000 for SGLang."""

    @hookimpl
    def on_pod_create(self, pod: Pod, ctx: PodContext) -> None:
        if not ctx.role.worker_replicas:
            return
        engine = container(pod, self.container)
        if starts_ray(engine):
            return
        layout = Layout.of(engine, ctx, self.container, self.engine)
        command = layout.command
        if any(each and each.uses_ray for each in (layout.entry, layout.worker)):
            return
        if command.container is not engine:
            raise not_found(engine)
        _check(layout)
        wanted = self._sglang(layout) if command.engine == "sglang" else self._vllm(layout)
        missing = {flag: value for flag, value in wanted.items() if not command.has(flag)}
        if flags.HEADLESS in missing:
            if API_SERVER_MODULE in command.launcher:
                raise InvalidSpecError(f"{API_SERVER_MODULE} ignores {flags.HEADLESS}; start workers with `vllm serve`")
            _drop_network_probes(engine)
        if command.is_balanced_outside and not ctx.is_entry and not picker_skips_workers(ctx):
            pod["metadata"]["labels"].setdefault(Label.TAKES_REQUESTS, "true")
        command.append([str(word) for pair in missing.items() for word in pair if word is not None])

    def _sglang(self, layout: Layout) -> Wanted:
        address = f"{_ENTRY}:{self.port or _SGLANG_PORT}"
        return {flags.NODES: layout.pods, flags.NODE_RANK: layout.index, flags.INIT_ADDRESS: address}

    def _vllm(self, layout: Layout) -> Wanted:
        headless: Wanted = {flags.HEADLESS: None} if layout.index and not layout.command.is_balanced_outside else {}
        local = layout.local_ranks()
        if local is None:
            node: Wanted = {flags.NODES: layout.pods, flags.NODE_RANK: layout.index}
            return {**node, flags.MASTER_ADDRESS: _ENTRY, flags.MASTER_PORT: self.port or _MASTER_PORT, **headless}
        ranks = layout.command.number(flags.DATA) or 1
        if not layout.command.has(flags.DATA_RANK) and ranks != (placed := local[0] + local[1] * (layout.pods - 1)):
            raise InvalidSpecError(f"{flags.DATA} is {ranks}, but the role's {layout.pods} pods hold {placed} ranks")
        address: Wanted = {flags.DATA_ADDRESS: _ENTRY, flags.DATA_PORT: self.port or _DATA_PORT}
        if layout.rank_per_pod:
            return {flags.DATA_RANK: layout.index} | address
        start: Wanted = {flags.DATA_START_RANK: local[0] + local[1] * (layout.index - 1)} if layout.index else {}
        return {flags.DATA_LOCAL: local[layout.index > 0]} | address | start | headless


def _check(layout: Layout) -> None:
    """Refuses a layout that the engine is sure to refuse. Sizes that are in variables are left for it to judge."""
    layout.check_nodes()
    if layout.entry and layout.worker and layout.entry.engine != layout.worker.engine:
        raise InvalidSpecError(f"the entry pod runs {layout.entry.engine} and its workers run {layout.worker.engine}")
    written = layout.command.flags
    sizes = (
        written.values.get(flag, "1") for flag in (flags.TENSOR, flags.PIPELINE, flags.PREFILL_CONTEXT, flags.DATA)
    )
    if not written.hidden and all(size.isdecimal() for size in sizes):
        layout.gpus()


def _drop_network_probes(engine: Container) -> None:
    """A headless worker listens on no port, so the entry's probes would never pass."""
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        if "exec" not in engine.get(probe, {}):
            engine.pop(probe, None)
