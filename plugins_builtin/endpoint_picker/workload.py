"""One picker: its Deployment, its Service and its Lease. A picker process serves exactly one pool."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from kthena import DEPLOYMENT, SERVICE, Kind, ServingContext, container, stamp
from plugins_builtin.endpoint_picker import scheduling
from plugins_builtin.endpoint_picker.deployments import POD_DIGEST, has_available_pod, is_rolled_out
from plugins_builtin.endpoint_picker.flags import add_flag, switch, take_flags
from plugins_builtin.endpoint_picker.istio import DESTINATION_RULE, destination_rule
from plugins_builtin.endpoint_picker.model_ports import ModelPorts
from plugins_builtin.endpoint_picker.options import Options
from plugins_builtin.endpoint_picker.pod import PORTS, has_tokenizer, pod_spec, ports
from plugins_builtin.endpoint_picker.pools import ALPHA_POOL, pool_name, served_kinds
from plugins_builtin.endpoint_picker.rbac import COMPONENT, model_secrets, picker_account
from plugins_builtin.endpoint_picker.shutdown import answer_seconds, let_answers_finish
from plugins_builtin.endpoint_picker.template import MAIN, containers_by_path
from plugins_builtin.routing.backends import at_revision, live_revisions
from plugins_builtin.routing.names import backend_name
from plugins_builtin.routing.objects import PREFIX, Object, annotate, annotation, app_labels, digest, manifest

LEASE = Kind("coordination.k8s.io/v1", "Lease", "leases")

_TEXT_FLAGS = ("config-text", "configText")
_CONFIG_FLAGS = (*_TEXT_FLAGS, "config-file", "configFile")
_DEFAULT_CONFIG = PREFIX + "default-config"
_ELECTION = "ha-enable-leader-election"
_STAND_IN = {"app.kubernetes.io/role": "stand-in"}
# Time for the gateway to learn of a new pod before the old one goes.
_OVERLAP_SECONDS = 5


def deployment_name(ctx: ServingContext, revision: str | None) -> str:
    return backend_name(ctx, revision, "-kthena-router-scheduler")


def service_name(ctx: ServingContext, revision: str | None) -> str:
    return backend_name(ctx, revision, "-epp-service")


def _stand_in_name(ctx: ServingContext, revision: str | None) -> str:
    return backend_name(ctx, revision, "-epp-stand-in")


def is_available(ctx: ServingContext, revision: str | None) -> bool:
    names = deployment_name(ctx, revision), _stand_in_name(ctx, revision)
    return any(has_available_pod(ctx.cluster.get(DEPLOYMENT, name)) for name in names)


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
    def live_stand_in(self) -> Object | None:
        return self.ctx.cluster.get(DEPLOYMENT, _stand_in_name(self.ctx, self.revision))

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
        written = self._switch(_ELECTION)
        return self.replicas > 1 if written is None else written

    def _switch(self, name: str) -> bool | None:
        return switch(self.options.template.container(MAIN) or {}, name)

    @cached_property
    def needs_lease(self) -> bool:
        """A leader exits when it loses its Lease, so that stays until a picker that needs none has taken over."""
        if self.elects_leader or not (has_available_pod(self.live) and self.ctx.cluster.get(LEASE, self.lease_name)):
            return self.elects_leader
        return not self._is_done(self.wanted)

    def _is_done(self, deployment: Object) -> bool:
        live = self.ctx.cluster.get(DEPLOYMENT, deployment["metadata"]["name"])
        return self.ctx.cluster.is_applied(deployment) and is_rolled_out(live)

    @property
    def _selector(self) -> dict[str, str]:
        return app_labels(self.ctx, COMPONENT) | {"app.kubernetes.io/instance": self.name}

    def objects(self) -> Iterator[Object]:
        deployments = self._deployments()
        if self.needs_lease:
            # Made here, because RBAC cannot limit `create` to one name.
            yield manifest(LEASE, self.lease_name, self._selector)
        yield from deployments
        exposed = {
            port["name"]: port
            for _, each in containers_by_path(self.wanted["spec"]["template"]["spec"])
            for port in each.get("ports", ())
            if port.get("name") in PORTS
        }
        service_ports = [
            {"name": name, "port": port["containerPort"], "protocol": port.get("protocol", "TCP"), "targetPort": name}
            for name, port in sorted(exposed.items())
        ]
        spec = {"selector": self._selector, "ports": service_ports}
        yield manifest(SERVICE, service_name(self.ctx, self.revision), self._selector, spec=spec)

    def destination_rules(self) -> Iterator[Object]:
        if self.ctx.cluster.serves(DESTINATION_RULE) and self._switch("secure-serving") is not False:
            name, service = backend_name(self.ctx, self.revision, "-epp-tls"), service_name(self.ctx, self.revision)
            yield destination_rule(name, self._selector, service, ports(self.options)["grpc"])

    def _deployments(self) -> list[Object]:
        """Only a leader turns ready, so a new pod cannot while the old leader runs. A stand-in serves in between."""
        wanted, live = self.wanted, self.live
        if live is None or not self.replicas or self._is_done(wanted):
            return [wanted]
        if self.revision not in (None, *live_revisions(self.ctx)) and not self.live_stand_in:
            # Its groups were promoted. Their former spec cannot be read, and the live one could restart it.
            return [self._as_it_is(live)]
        is_written = self.ctx.cluster.is_applied(wanted) or annotation(live, POD_DIGEST) == annotation(
            wanted, POD_DIGEST
        )
        must_wait = self.elects_leader and has_available_pod(live) and not is_written
        if not (must_wait or self.live_stand_in):
            return [wanted]
        stand_in = self._deployment(stand_in=True)
        return [self._as_it_is(live) if must_wait and not self._is_done(stand_in) else wanted, stand_in]

    def _as_it_is(self, live: Object) -> Object:
        spec = {key: live["spec"][key] for key in self.wanted["spec"] if key in live["spec"]}
        deployment = manifest(DEPLOYMENT, self.name, self._selector, spec=spec)
        for key in self.wanted["metadata"]["annotations"]:
            annotate(deployment, key, annotation(live, key) or "unknown")
        return deployment

    @cached_property
    def wanted(self) -> Object:
        # A picker of the first release keeps its pod until its next edit, so that an upgrade does not restart it.
        if self.live and self.live["spec"].get("strategy", {}).get("type") == "Recreate":
            first = self._deployment(first_defaults=True)
            if self.ctx.cluster.is_applied(first):
                return first
        return self._deployment()

    def _deployment(self, *, stand_in: bool = False, first_defaults: bool = False) -> Object:
        options, ctx = self.options, self.ctx
        pod = pod_spec(options, model_secrets(ctx), first_defaults=first_defaults)
        pod["serviceAccountName"] = picker_account(options, ctx)
        main, written = container({"spec": pod}, MAIN), options.template.metadata
        selector = self._selector | (_STAND_IN if stand_in else {})
        metadata = {"labels": written.labels | selector} | (
            {"annotations": written.annotations} if written.annotations else {}
        )
        template = {"metadata": metadata, "spec": pod}
        spec = {
            "replicas": 1 if stand_in else self.replicas,
            "selector": {"matchLabels": selector},
            "template": template,
        }
        if first_defaults:
            spec["strategy"] = {"type": "Recreate"}
        else:
            elects = self.elects_leader and not stand_in
            let_answers_finish(pod, self._answer_seconds(), elects_leader=elects)
            # The old leader has to go before a new pod can turn ready.
            pace = {"maxSurge": "100%", "maxUnavailable": "100%" if elects else 0}
            spec |= {"strategy": {"type": "RollingUpdate", "rollingUpdate": pace}, "minReadySeconds": _OVERLAP_SECONDS}
        name = _stand_in_name(ctx, self.revision) if stand_in else self.name
        deployment = manifest(DEPLOYMENT, name, selector, spec=spec)
        config = self._config(main, deployment)
        self._add_flags(main)
        add_flag(main, *config)
        if stand_in:
            # A stand-in must not wait for the Lease. The last flag wins, so this overrides one in the template.
            main["args"] = [*main["args"], f"--{_ELECTION}=false"]
        annotate(deployment, POD_DIGEST, digest(template))
        return stamp(deployment, ignoring=["replicas"] if options.replicas is None else [])

    def _answer_seconds(self) -> int:
        revisions = [self.revision] if self.revision else [None, *live_revisions(self.ctx)]
        return answer_seconds(at_revision(self.ctx, revision) for revision in revisions)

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
            add_flag(main, _ELECTION)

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
        split = ModelPorts(self.options, self.ctx).is_split(self.revision)
        running = self._running_config()
        kept = running and annotation(self.live, _DEFAULT_CONFIG) == digest([image, split, running])
        text = running if running and kept else scheduling.default_text(split=split)
        annotate(deployment, _DEFAULT_CONFIG, digest([image, split, text]))
        return text

    def _running_config(self) -> str | None:
        containers = self.live["spec"]["template"]["spec"]["containers"] if self.live else ()
        found = next((take_flags(dict(each), _TEXT_FLAGS) for each in containers if each["name"] == MAIN), None)
        return found[1] if found else None
