from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from kthena import (
    SERVICE,
    ConfigModel,
    Context,
    InvalidSpecError,
    Label,
    Plugin,
    Pod,
    PodContext,
    Problem,
    Quantity,
    RoleContext,
    container,
    format_quantity,
    hookimpl,
    mount_volume,
    parse_quantity,
    set_env,
)
from plugins_builtin._name_types import ExtendedResource, LabelValue, ObjectName, QualifiedName
from plugins_builtin.engines.flags import Engine
from plugins_builtin.engines.layout import Layout
from plugins_builtin.gpu_shaping import devices, edits
from plugins_builtin.volcano_gang import CLAIMS_IGNORED, VolcanoGang


def _count_or_auto(value: object) -> object:
    if value == "auto" or (type(value) is int and value >= 0):
        return value
    raise ValueError("must be a whole number from 0, or auto")


def _positive(value: str) -> str:
    if parse_quantity(value) <= 0:
        raise ValueError("must be more than 0")
    return value


def _sorted(values: tuple[str, ...]) -> tuple[str, ...]:
    """So that the order of a list, which means nothing, is no new revision."""
    return tuple(sorted(set(values)))


Amount = Annotated[Quantity, AfterValidator(_positive)]


class Rdma(ConfigModel):
    resource: ExtendedResource
    """The site's name for the device, such as `rdma/hca` or `vpc.amazonaws.com/efa`."""
    count: int = Field(default=1, ge=1, strict=True)
    """Devices for each pod."""


class GpuShaping(Plugin):
    """Gives the engine container its accelerators and what goes with them. It keeps what the template sets."""

    writes = (SERVICE,)
    replaceable = (SERVICE,)

    count: Annotated[int | Literal["auto"], BeforeValidator(_count_or_auto)] = 1
    """GPUs for each pod, or `auto` to work that out from the engine's parallelism flags and the role's size."""
    resource: ExtendedResource = "nvidia.com/gpu"
    """The extended resource to ask for."""
    container: str | None = None
    """The engine container. The first one by default."""
    engine: Engine | None = None
    """For `auto`: the engine whose flags the container's arguments are, when an entrypoint hides the command."""
    claim_template: ObjectName | None = None
    """A ResourceClaimTemplate to take each pod's GPUs from, in place of the extended resource."""
    extra_resources: dict[QualifiedName, Amount] = {}
    """Further limits that go with the devices, such as `volcano.sh/vgpu-memory`. They are not multiplied."""
    products: Annotated[tuple[LabelValue, ...], AfterValidator(_sorted)] = ()
    """Run only on nodes that have one of these, such as `NVIDIA-H100-80GB-HBM3`."""
    product_label: QualifiedName | None = None
    """The node label that names the product. The vendor's usual one by default."""
    taints: Annotated[tuple[QualifiedName, ...], AfterValidator(_sorted)] | None = None
    """The keys of the `NoSchedule` taints to tolerate. The resource's name by default."""
    runtime_class_name: ObjectName | None = None
    """The RuntimeClass, where the vendor's runtime is not the nodes' default."""
    cpu_per_gpu: Amount | None = None
    """The CPU request, for each GPU."""
    memory_per_gpu: Amount | None = None
    """The memory request and limit, for each GPU."""
    shm_size: Amount | None = None
    """A size limit for `/dev/shm`. Without one, only the pod's memory limit bounds it."""
    rdma: Rdma | None = None
    """An RDMA device to ask for. It comes with the `IPC_LOCK` capability."""

    @hookimpl
    def validate_spec(self, ctx: Context) -> Iterator[Problem]:
        if self.products and not self._product_label:
            yield Problem("config.productLabel", f"is needed with products, as {self.resource} has no usual one")
        if self.resource == devices.VOLCANO_VGPU and ctx.model_serving.spec.scheduler_name != "volcano":
            yield Problem("config.resource", f"{self.resource} needs spec.schedulerName to be volcano")
        if self.claim_template and ctx.model_serving.spec.scheduler_name == "volcano":
            gangs = [each for each in ctx.plugins.values() if isinstance(each, VolcanoGang)]
            if not all(each.settings.allocates_claims for each in gangs):
                yield Problem("config.claimTemplate", CLAIMS_IGNORED, warning=True)
        for name in self.extra_resources:
            if name == self.resource:
                yield Problem("config.extraResources", f"cannot have {name}; set count")
            elif "/" not in name and not name.startswith("hugepages-"):
                yield Problem("config.extraResources", f"takes extended resources and huge pages, not {name}")
        for pod, layout in Layout.in_templates(ctx, self.container, self.engine) if self.count == "auto" else ():
            if layout.wrong_nodes:
                yield Problem(pod.path, layout.wrong_nodes, warning=True)

    @hookimpl
    def on_pod_create(self, pod: Pod, ctx: PodContext) -> None:
        engine = container(pod, self.container)
        if count := self._count(engine, ctx):
            self._add_devices(pod, engine, count)
            self._place(pod)
            if self.resource == devices.TPU and ctx.role.worker_replicas:
                edits.name_tpu_hosts(pod, engine, ctx)
        elif self.resource.startswith(devices.NVIDIA_DOMAIN):
            # CUDA images ask for all of the node's GPUs, and only an allocation overrides that.
            set_env(engine, "NVIDIA_VISIBLE_DEVICES", "void")
        # With hostIPC the pod has the node's /dev/shm, which a mount would hide.
        if not pod["spec"].get("hostIPC"):
            size = {"sizeLimit": self.shm_size} if self.shm_size else {}
            mount_volume(pod, engine, {"name": "kthena-shm", "emptyDir": {"medium": "Memory"} | size}, "/dev/shm")

    @hookimpl
    def role_companions(self, ctx: RoleContext) -> Iterator[dict[str, Any]]:
        if self.resource == devices.TPU and ctx.role.worker_replicas:
            yield {
                "apiVersion": SERVICE.api_version,
                "kind": SERVICE.kind,
                "metadata": {"name": edits.tpu_subdomain(ctx.group_name, ctx.role_id)},
                "spec": {
                    "clusterIP": "None",
                    "publishNotReadyAddresses": True,
                    "selector": {Label.GROUP_NAME: ctx.group_name, Label.ROLE_ID: ctx.role_id},
                },
            }

    @property
    def _product_label(self) -> str | None:
        return self.product_label or devices.product_label(self.resource)

    def _count(self, engine: edits.Container, ctx: PodContext) -> int:
        written = edits.asked_for(engine)
        if self.resource in written:
            return _whole_number(written[self.resource], self.resource)
        for other, amount in written.items():
            if devices.is_accelerator(other) and other not in self.extra_resources and _whole_number(amount, other):
                raise InvalidSpecError(
                    f"container {engine.get('name')!r} asks for {other}, and would get {self.resource} too; "
                    "set `resource`, or leave this role out of the plugin's scope"
                )
        if self.count != "auto":
            return self.count
        try:
            count = Layout.of(engine, ctx, self.container, self.engine).gpus()
        except InvalidSpecError as error:
            raise InvalidSpecError(f"count: auto: {error}") from None
        if count > 1 and devices.is_slice(self.resource):
            raise InvalidSpecError(f"count: auto: the engine needs {count} GPUs, and {self.resource} is a slice of one")
        return count

    def _add_devices(self, pod: Pod, engine: edits.Container, count: int) -> None:
        if self.claim_template and self.resource not in edits.asked_for(engine):
            edits.claim(pod, engine, self.claim_template)
        else:
            edits.limit(engine, self.resource, str(count))
        for resource, amount in self.extra_resources.items():
            edits.limit(engine, resource, amount)
        # No CPU limit: throttling stalls the loop that feeds the GPUs.
        if self.cpu_per_gpu:
            edits.ask(engine, "cpu", format_quantity(parse_quantity(self.cpu_per_gpu) * count), "requests")
        if self.memory_per_gpu:
            memory = format_quantity(parse_quantity(self.memory_per_gpu) * count)
            edits.ask(engine, "memory", memory, "requests", "limits")
        if self.rdma:
            edits.limit(engine, self.rdma.resource, str(self.rdma.count))
            edits.add_capability(engine, "IPC_LOCK")

    def _place(self, pod: Pod) -> None:
        for taint in (self.resource,) if self.taints is None else self.taints:
            edits.tolerate(pod, taint)
        if self.products and (label := self._product_label):
            edits.select_nodes(pod, label, self.products)
        if self.runtime_class_name:
            pod["spec"].setdefault("runtimeClassName", self.runtime_class_name)


def _whole_number(written: object, resource: str) -> int:
    try:
        amount = parse_quantity(written)
    except ValueError as error:
        raise InvalidSpecError(f"{resource}: {error}") from None
    if amount < 0 or amount.denominator != 1:
        raise InvalidSpecError(f"{resource} must be a whole number from 0, not {written}")
    return int(amount)
