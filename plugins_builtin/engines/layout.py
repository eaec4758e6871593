"""How an engine's ranks are spread over the pods of a role replica."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from kthena import Context, InvalidSpecError, PodContext, Role
from plugins_builtin._lws_variables import EQUIVALENTS
from plugins_builtin._templates import PodSpec, items, pod_specs
from plugins_builtin.engines import flags
from plugins_builtin.engines.command import Container, EngineCommand, command_in, find_command, not_found
from plugins_builtin.engines.flags import Engine
from plugins_builtin.engines.unknown import Holds, unknown


@dataclass(frozen=True)
class Layout:
    """One pod's view. It is the same before and after `engine-rendezvous` has added its flags."""

    entry: EngineCommand | None
    worker: EngineCommand | None
    command: EngineCommand
    """The pod's own, or the entry's for a worker that only joins a Ray cluster."""
    pods: int
    index: int

    @classmethod
    def of(cls, container: Container, ctx: PodContext, name: str | None, assumed: Engine | None) -> "Layout":
        return cls._at(container, ctx, ctx.role, ctx.worker_index, name, assumed)

    @classmethod
    def in_templates(cls, ctx: Context, name: str | None, assumed: Engine | None) -> Iterator[tuple[PodSpec, "Layout"]]:
        """For `validate_spec`: each template in the plugin's scope whose own engine command can be read."""
        for pod in pod_specs(ctx):
            role, containers = ctx.model_serving.spec.role(pod.role), items(pod.spec, "containers", dict)
            engine = next((each for each in containers if name in (None, each.get("name"))), None)
            if not (role and engine and ctx.scope.covers(pod.role, entry=pod.is_entry)):
                continue
            try:
                layout = cls._at(engine, ctx, role, int(not pod.is_entry), name, assumed)
            except (InvalidSpecError, TypeError):
                # Shaping the pod reports it, unless another plugin mends it first.
                continue
            if layout.command.container is engine:
                yield pod, layout

    @classmethod
    def _at(
        cls, container: Container, ctx: Context, role: Role, index: int, name: str | None, assumed: Engine | None
    ) -> "Layout":
        on_entry, on_worker = _injected(ctx, role, entry=True), _injected(ctx, role, entry=False)
        own = find_command(container, assumed, on_worker if index else on_entry)
        if not index:
            template = role.worker_template if role.worker_replicas else None
            entry, worker = own, command_in(template, name, assumed, on_worker)
        else:
            entry, worker = command_in(role.entry_template, name, assumed, on_entry), own
        command = own or entry
        if command is None:
            raise not_found(container)
        return cls(entry, worker, command, role.worker_replicas + 1, index)

    def gpus(self) -> int:
        """How many this pod needs."""
        command = self.command
        if command.flags.hidden:
            raise InvalidSpecError(f"there may be parallelism flags that cannot be read: {command.flags.hidden}")
        self.check_nodes(in_variables=not command.is_literal)
        sizes = {flag: command.number(flag) or 1 for flag in (flags.TENSOR, flags.PIPELINE, flags.PREFILL_CONTEXT)}
        per_rank, ranks = math.prod(sizes.values()), command.number(flags.DATA) or 1
        if (local := self.local_ranks()) is not None:
            return per_rank * local[self.index > 0]
        if command.has(flags.OLD_ATTENTION_DATA):
            # Those ranks share the tensor-parallel GPUs.
            ranks = 1
        if command.engine == "sglang" and ranks > 1 and self.pods > 1:
            raise InvalidSpecError(
                f"SGLang cannot spread {flags.DATA} over pods; use {flags.ATTENTION_DATA}, or more replicas of the role"
            )
        if ranks > 1 and (command.number(flags.ATTENTION_DATA) or 1) > 1:
            raise InvalidSpecError(f"SGLang takes {flags.DATA} or {flags.ATTENTION_DATA}, not both")
        share, left_over = divmod(per_rank * ranks, self.pods)
        if left_over or (share % per_rank and per_rank % share):
            asked = " x ".join(f"{flag} {size}" for flag, size in (sizes | {flags.DATA: ranks}).items() if size > 1)
            raise InvalidSpecError(
                f"{asked or 'an engine with no parallelism flags'} cannot be divided evenly "
                f"over the role's {self.pods} pods (workerReplicas + 1)"
            )
        return share

    def check_nodes(self, *, in_variables: bool) -> None:
        """A number that comes from a variable may count the pods of other roles too."""
        if (in_variables or self.command.spelt.get(flags.NODES, "").isdecimal()) and self.wrong_nodes:
            raise InvalidSpecError(self.wrong_nodes)

    @property
    def wrong_nodes(self) -> str | None:
        # One that cannot be known is taken for the role's size.
        written = self.command.flags.values.get(flags.NODES, "")
        if not written.isdecimal() or written.lstrip("0") == str(self.pods):
            return None
        return f"{flags.NODES} is {written[:20]}, but the role has {self.pods} pods (workerReplicas + 1)"

    @property
    def rank_per_pod(self) -> bool:
        return self.command.has(flags.DATA_RANK) or self.command.has(flags.EXTERNAL_BALANCING)

    def local_ranks(self) -> tuple[int, int] | None:
        """vLLM's data-parallel ranks on the entry and on each worker. `None` unless each pod holds whole ranks."""
        command, workers, both = self.command, self.pods - 1, (self.entry, self.worker)
        if command.engine != "vllm" or (workers and any(each and each.has(flags.NODES) for each in both)):
            return None
        if self.rank_per_pod:
            return 1, 1
        ranks = command.number(flags.DATA) or 1
        entry, worker = (each.number(flags.DATA_LOCAL, least=0) if each else None for each in both)
        if ranks == 1 and 0 not in (entry, worker):
            return None
        all_written = None not in (entry, worker)[: self.pods]
        if entry is None:
            if worker is None:
                return None if ranks % self.pods else (ranks // self.pods, ranks // self.pods)
            entry = ranks - worker * workers
        elif worker is None:
            worker = (ranks - entry) // workers if workers else 0
        placed = entry + worker * workers
        # Fewer can be right: with both numbers written, or no workers, other roles may hold the rest.
        if entry < 0 or (workers and worker < 1) or placed > ranks or (placed < ranks and not all_written):
            raise InvalidSpecError(
                f"{flags.DATA} {ranks} cannot be divided over the role's {self.pods} pods with this {flags.DATA_LOCAL}"
            )
        return entry, worker


def _injected(ctx: Context, role: Role, *, entry: bool) -> dict[str, str]:
    """What all pods get. Every pod must work out the same layout, so what differs between workers is unknown."""
    workers = role.worker_replicas
    index = "0" if entry else "1" if workers == 1 else unknown("WORKER_INDEX differs between workers", Holds.HARMLESS)
    address = unknown("ENTRY_ADDRESS is a host name", Holds.HARMLESS)
    values = {"GROUP_SIZE": str(workers + 1), "ENTRY_ADDRESS": address, "WORKER_INDEX": index}
    if "leaderworkerset" in ctx.plugins:
        values |= {theirs: values[ours] for theirs, ours in EQUIVALENTS.items()}
    return values
