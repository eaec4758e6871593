from collections.abc import Iterator
from contextlib import suppress

from pydantic import Field

from kthena import Context, InvalidSpecError, Label, Plugin, Pod, PodContext, Problem, container, hookimpl
from plugins_builtin.engines import flags, vllm_rules
from plugins_builtin.engines.command import Container, not_found, starts_ray
from plugins_builtin.engines.dns import resolver_warnings, use_cluster_dns
from plugins_builtin.engines.flags import Engine
from plugins_builtin.engines.layout import Layout
from plugins_builtin.routing.roles import SplitsRoles, picker_skips_workers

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
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        """Only warnings. What is refused is refused when a pod is shaped."""
        if not any(
            each.worker_replicas and ctx.scope.covers(each.name) for each in ctx.model_serving.spec.template.roles
        ):
            yield Problem("", "has no effect, as no role in its scope has workers", warning=True)
        for pod, layout in Layout.in_templates(ctx, self.container, self.engine):
            with suppress(InvalidSpecError):
                if layout.pods == 1 or _uses_ray(layout):
                    continue
                wanted = self._wanted(layout)
                yield from (Problem(pod.path, message, warning=True) for message in _warnings(layout, wanted))
                if any(_ENTRY in str(layout.command.spelt.get(flag, value)) for flag, value in wanted.items()):
                    yield from resolver_warnings(pod, gets_cluster_dns=True)

    @hookimpl
    def on_pod_create(self, pod: Pod, ctx: PodContext) -> None:
        if not ctx.role.worker_replicas:
            return
        use_cluster_dns(pod)
        engine = container(pod, self.container)
        if starts_ray(engine):
            return
        layout = Layout.of(engine, ctx, self.container, self.engine)
        command = layout.command
        if _uses_ray(layout):
            return
        if command.container is not engine:
            raise not_found(engine)
        _check(layout)
        # A flag inside a variable is overridden, but for a data-parallel rank, which may count other roles' too.
        kept = {*command.spelt, *filter(command.has, [flags.DATA_RANK])}
        missing = {flag: value for flag, value in self._wanted(layout).items() if flag not in kept}
        if flags.HEADLESS in missing:
            vllm_rules.check_can_be_headless(command)
            _drop_network_probes(engine)
        is_headless = flags.HEADLESS in missing or command.has(flags.HEADLESS)
        if is_headless and command.flags.values.get(flags.API_SERVERS, "0") != "0":
            # vLLM refuses any other count on a headless pod, and takes the last one.
            missing[flags.API_SERVERS] = 0
        if not ctx.is_entry and _takes_requests(layout, ctx):
            pod["metadata"]["labels"].setdefault(Label.TAKES_REQUESTS, "true")
        command.append([str(word) for pair in missing.items() for word in pair if word is not None])

    def _wanted(self, layout: Layout) -> Wanted:
        """These must not change between versions of this plugin: a worker may be rebuilt beside an older entry pod."""
        return self._sglang(layout) if layout.command.engine == "sglang" else self._vllm(layout)

    def _sglang(self, layout: Layout) -> Wanted:
        address = f"{_ENTRY}:{self.port or _SGLANG_PORT}"
        return {flags.NODES: layout.pods, flags.NODE_RANK: layout.index, flags.INIT_ADDRESS: address}

    def _vllm(self, layout: Layout) -> Wanted:
        command, local = layout.command, layout.local_ranks()
        vllm_rules.check_balancing(command)
        serves = command.balancing or _implies_hybrid(layout)
        headless: Wanted = {flags.HEADLESS: None} if layout.index and not serves else {}
        if local is None or _goes_by_nodes(layout, local):
            node: Wanted = {flags.NODES: layout.pods, flags.NODE_RANK: layout.index}
            # vLLM works this out from --nnodes in every other mode.
            if command.has(flags.MULTI_PORT_BALANCING) and not command.has(flags.DATA_LOCAL):
                node[flags.DATA_LOCAL] = max(1, (command.number(flags.DATA) or 1) // layout.pods)
            return {**node, flags.MASTER_ADDRESS: _ENTRY, flags.MASTER_PORT: self.port or _MASTER_PORT, **headless}
        ranks = command.number(flags.DATA) or 1
        if not command.has(flags.DATA_RANK) and ranks != (placed := local[0] + local[1] * (layout.pods - 1)):
            raise InvalidSpecError(f"{flags.DATA} is {ranks}, but the role's {layout.pods} pods hold {placed} ranks")
        address: Wanted = {flags.DATA_ADDRESS: _ENTRY, flags.DATA_PORT: self.port or _DATA_PORT}
        if layout.rank_per_pod:
            return {flags.DATA_RANK: layout.index} | address
        start: Wanted = {flags.DATA_START_RANK: local[0] + local[1] * (layout.index - 1)} if layout.index else {}
        # Spelt out, so that the pods agree on the mode whatever their version makes of a start rank of 0.
        hybrid: Wanted = {flags.HYBRID_BALANCING: None} if _implies_hybrid(layout) else {}
        return {flags.DATA_LOCAL: local[layout.index > 0]} | address | start | hybrid | headless


def _uses_ray(layout: Layout) -> bool:
    return any(each and each.uses_ray for each in (layout.entry, layout.worker))


def _goes_by_nodes(layout: Layout, local: tuple[int, int]) -> bool:
    """With the data-parallel flag itself inside a variable, `--nnodes` is used wherever vLLM can work out the rest."""
    commands = [each for each in (layout.entry, layout.worker) if each]
    if any(flags.DATA in each.spelt for each in commands):
        return False
    is_hybrid = all(flags.HYBRID_BALANCING in each.spelt and len(each.balancing) == 1 for each in commands)
    if not is_hybrid and any(each.balancing for each in commands):
        return False
    return local[0] == local[1] and local[0] * layout.pods == layout.command.number(flags.DATA)


def _ranks_held(layout: Layout) -> int | None:
    """Whole data-parallel ranks on each worker, if that is known."""
    if (local := layout.local_ranks()) is not None:
        return local[1]
    written = layout.command.flags
    if written.hidden or not written.values.get(flags.DATA, "1").isdecimal():
        return None
    return (layout.command.number(flags.DATA) or 1) // layout.pods


def _implies_hybrid(layout: Layout) -> bool:
    """One template names the mode. A start rank on the entry is not enough, as versions of vLLM differ on it."""
    entry, worker = layout.entry, layout.worker
    if not (entry and worker):
        return False
    if not (entry.has(flags.HYBRID_BALANCING) or (entry.has(flags.DATA_START_RANK) and worker.balancing)):
        return False
    if any(each.may_be_headless or set(each.balancing) - {flags.HYBRID_BALANCING} for each in (entry, worker)):
        return False
    local = layout.local_ranks()
    return local is not None and local[0] > 0


def _takes_requests(layout: Layout, ctx: PodContext) -> bool:
    if layout.command.is_balanced_outside:
        return not picker_skips_workers(ctx)
    if layout.command.is_dynamo or not _implies_hybrid(layout):
        return False
    # endpoint-picker gives its sidecar only to workers whose own flags name the mode.
    return not any(isinstance(each, SplitsRoles) and each.split(ctx.model_serving) for each in ctx.plugins.values())


def _warnings(layout: Layout, wanted: Wanted) -> Iterator[str]:
    """What is very likely not to start, though with some engines or beside other roles it does."""
    command = layout.command
    if layout.wrong_nodes:
        yield layout.wrong_nodes
    elif not command.flags.hidden and all(command.flags.values.get(flag, "1").isdecimal() for flag in flags.SIZES):
        try:
            layout.gpus()
        except InvalidSpecError as error:
            yield str(error)
    if command.engine != "vllm":
        return
    yield from vllm_rules.balancing_warnings(command, _ranks_held(layout) if layout.index else None)
    if flags.HEADLESS in wanted:
        yield from vllm_rules.headless_warnings(command)
    is_internal = not (layout.index or command.balancing or command.may_be_headless or _implies_hybrid(layout))
    has_ranks = _ranks_held(layout) and wanted.get(flags.DATA_LOCAL) != 0
    if is_internal and has_ranks and command.has(flags.DATA_START_RANK):
        yield (
            f"vLLM 0.36 takes {flags.DATA_START_RANK} on the entry pod for hybrid balancing, and refuses its "
            f"headless workers; remove it, or add {flags.HYBRID_BALANCING}"
        )


def _check(layout: Layout) -> None:
    """Refuses a layout that the engine is sure to refuse. Sizes that are in variables are only warned of."""
    layout.check_nodes(in_variables=False)
    if layout.entry and layout.worker and layout.entry.engine != layout.worker.engine:
        raise InvalidSpecError(f"the entry pod runs {layout.entry.engine} and its workers run {layout.worker.engine}")
    if layout.command.is_literal:
        layout.gpus()


def _drop_network_probes(engine: Container) -> None:
    """A headless worker listens on no port, so the entry's probes would never pass."""
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        if "exec" not in engine.get(probe, {}):
            engine.pop(probe, None)
