"""One picker: its Deployment, its Service and its Lease. A picker process serves exactly one pool."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kthena import DEPLOYMENT, SERVICE, Condition, Kind, ServingContext, container, find_condition, stamp
from plugins_builtin.endpoint_picker import scheduling
from plugins_builtin.endpoint_picker.flags import add_flag, has_flag, take_flags
from plugins_builtin.endpoint_picker.options import Options, options_in
from plugins_builtin.endpoint_picker.pod import PORTS, has_tokenizer, pod_spec, ports
from plugins_builtin.endpoint_picker.pools import ALPHA_POOL, pool_name, served_kinds
from plugins_builtin.endpoint_picker.rbac import COMPONENT, model_secrets, picker_account
from plugins_builtin.endpoint_picker.template import MAIN, containers_by_path
from plugins_builtin.routing.backends import at_revision
from plugins_builtin.routing.conditions import not_ready, ready
from plugins_builtin.routing.names import backend_name
from plugins_builtin.routing.objects import PREFIX, Object, annotate, annotation, app_labels, digest, manifest

LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")
PICKER_READY = "SchedulerWorkloadReady"

_TEXT_FLAGS = ("config-text", "configText")
_CONFIG_FLAGS = (*_TEXT_FLAGS, "config-file", "configFile")
_DEFAULT_CONFIG = PREFIX + "default-config"


def deployment_name(ctx: ServingContext, revision: str | None) -> str:
    return backend_name(ctx, revision, "-kthena-router-scheduler")


def service_name(ctx: ServingContext, revision: str | None) -> str:
    return backend_name(ctx, revision, "-epp-service")


def is_available(ctx: ServingContext, revision: str | None) -> bool:
    live = ctx.cluster.get(DEPLOYMENT, deployment_name(ctx, revision))
    return live is not None and not _is_behind(live) and _available_replicas(live) > 0


def _is_behind(deployment: Object) -> bool:
    observed = (deployment.get("status") or {}).get("observedGeneration", 0)
    return bool(0 < observed < deployment["metadata"].get("generation", 0))


def _available_replicas(deployment: Object) -> int:
    return int((deployment.get("status") or {}).get("availableReplicas", 0))


@dataclass
class Workload:
    options: Options
    ctx: ServingContext
    revision: str | None

    @cached_property
    def name(self) -> str:
        return deployment_name(self.ctx, self.revision)

    @cached_property
    def live(self) -> Object | None:
        return self.ctx.cluster.get(DEPLOYMENT, self.name)

    @cached_property
    def replicas(self) -> int:
        # With no count configured, repeat the live one: dropping the field would reset the Deployment to 1.
        if self.options.replicas is None:
            return int(self.live["spec"].get("replicas", 1)) if self.live else 1
        return self.options.replicas

    @property
    def lease_name(self) -> str:
        """The picker derives it from its pool."""
        pool = pool_name(self.ctx, self.revision)
        return f"epp-{self.ctx.model_serving.namespace}-{pool}.gateway-api-inference-extension.sigs.k8s.io"

    @cached_property
    def elects_leader(self) -> bool:
        written = self.options.template.container(MAIN) or {}
        return self.replicas > 1 or has_flag(written, "ha-enable-leader-election")

    @property
    def _selector(self) -> dict[str, str]:
        return app_labels(self.ctx, COMPONENT) | {"app.kubernetes.io/instance": self.name}

    def objects(self) -> Iterator[Object]:
        deployment = self._deployment()
        if self.elects_leader:
            # Made here, because RBAC cannot limit `create` to one name.
            yield manifest(LEASE, self.lease_name, self._selector)
        yield deployment
        exposed = {
            port["name"]: port
            for _, each in containers_by_path(deployment["spec"]["template"]["spec"])
            for port in each.get("ports", ())
            if port.get("name") in PORTS
        }
        service_ports = [
            {"name": name, "port": port["containerPort"], "protocol": port.get("protocol", "TCP"), "targetPort": name}
            for name, port in sorted(exposed.items())
        ]
        spec = {"selector": self._selector, "ports": service_ports}
        yield manifest(SERVICE, service_name(self.ctx, self.revision), self._selector, spec=spec)

    def _deployment(self) -> Object:
        options, ctx = self.options, self.ctx
        pod = pod_spec(options, model_secrets(ctx)) | {"serviceAccountName": picker_account(options, ctx)}
        main, written = container({"spec": pod}, MAIN), options.template.metadata
        metadata = {"labels": written.labels | self._selector}
        template = {"metadata": metadata | ({"annotations": written.annotations} if written.annotations else {})}
        spec = {
            "replicas": self.replicas,
            # Only the leader turns ready, so a rolling update would wait for ever for the new pod.
            "strategy": {"type": "Recreate"},
            "selector": {"matchLabels": self._selector},
            "template": template | {"spec": pod},
        }
        deployment = manifest(DEPLOYMENT, self.name, self._selector, spec=spec)
        config = self._config(main, deployment)
        self._add_flags(main)
        add_flag(main, *config)
        return stamp(deployment, ignoring=["replicas"] if options.replicas is None else [])

    def _add_flags(self, main: Object) -> None:
        numbers = ports(self.options)
        add_flag(main, "pool-name", pool_name(self.ctx, self.revision))
        add_flag(main, "pool-namespace", self.ctx.model_serving.namespace)
        if served_kinds(self.ctx) == [ALPHA_POOL]:
            add_flag(main, "pool-group", ALPHA_POOL.group)
        add_flag(main, "zap-encoder", "json")
        add_flag(main, "grpc-port", str(numbers["grpc"]))
        add_flag(main, "grpc-health-port", str(numbers["grpc-health"]))
        if numbers["metrics"] != PORTS["metrics"]:
            add_flag(main, "metrics-port", str(numbers["metrics"]))
        if self.elects_leader:
            add_flag(main, "ha-enable-leader-election")

    def _config(self, main: Object, deployment: Object) -> tuple[str, str]:
        """The one config flag and its value. The template's own are taken out of `main`."""
        chosen = take_flags(main, _CONFIG_FLAGS)
        if self.options.config is not None:
            chosen = "config-text", scheduling.configured_text(self.options.config, self.ctx)
        flag, value = chosen or ("config-text", self._default_config(main["image"], deployment))
        if flag in _TEXT_FLAGS:
            value = scheduling.migrate(value, tokenizer=has_tokenizer(self.options))
        return flag, value

    def _default_config(self, image: str, deployment: Object) -> str:
        """The default config. A running picker keeps its own, so that a new release of the plugin does not restart it.

        The annotation is a digest of the image, the role split and the text. If any of them changed, start afresh.
        """
        own = at_revision(self.ctx, self.revision)
        split = (options_in(own) or self.options).split(own.model_serving) is not None
        running = self._running_config()
        kept = running and annotation(self.live, _DEFAULT_CONFIG) == digest([image, split, running])
        text = running if running and kept else scheduling.default_text(split=split)
        annotate(deployment, _DEFAULT_CONFIG, digest([image, split, text]))
        return text

    def _running_config(self) -> str | None:
        containers = self.live["spec"]["template"]["spec"]["containers"] if self.live else ()
        found = next((take_flags(dict(each), _TEXT_FLAGS) for each in containers if each["name"] == MAIN), None)
        return found[1] if found else None

    def condition(self) -> Condition:
        wanted, live, what = self._deployment(), self.live, f"Deployment {self.name}"
        if live is None or not self.ctx.cluster.is_applied(wanted) or _is_behind(live):
            return not_ready(PICKER_READY, "Progressing", f"{what} is being {'updated' if live else 'created'}")
        # Standbys never turn ready, so the Deployment's own verdict is no good above one replica.
        if _available_replicas(live):
            return ready(PICKER_READY)
        progressing, available = (find_condition(live, name) or {} for name in ("Progressing", "Available"))
        if (progressing.get("status"), progressing.get("reason")) == ("False", "ProgressDeadlineExceeded"):
            return not_ready(PICKER_READY, progressing["reason"], f"{what}: {progressing.get('message', 'timed out')}")
        if available.get("status") == "True":
            return ready(PICKER_READY)
        message = f"{what}: {available.get('message') or 'no pod is available'}"
        # This is where a quota or Pod Security says why there is no pod at all.
        if (failure := find_condition(live, "ReplicaFailure") or {}).get("status") == "True":
            message += f" {failure.get('message', '')}"
        return not_ready(PICKER_READY, available.get("reason") or "Progressing", message)
