"""Everything that the controller needs to run in a cluster. The Helm chart gives the same objects.

No name here is one of upstream's, whose manager may go on running in the same namespace for its other controllers.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kthena.api.crd import crd
from kthena.api.names import MODEL_SERVING
from kthena.install.rbac import read_rules, rules, translation_rules
from kthena.k8s.objects import Object
from kthena.plugins.registry import Registry
from kthena.plugins.translator import translating

NAME = "kthena-modelserving"
DEFAULT_NAMESPACE = "kthena-system"
DEFAULT_IMAGE = f"{NAME}:latest"
# The Dockerfile's, stated again for images built from it that end as another user.
DEFAULT_USER = 65532
WEBHOOK_NAME = f"{NAME}-webhook"
WEBHOOK_PATH = "/validate"
WEBHOOK_PORT = 8443
METRICS_PORT = 8080
CERTIFICATE_SECRET = f"{WEBHOOK_NAME}-certs"
SETTINGS_SECRET = f"{NAME}-plugin-settings"
SETTINGS_FOLDER = "/etc/kthena"
# Room for 10,000 pods in a few ModelServings.
RESOURCES = {"requests": {"cpu": "200m", "memory": "256Mi"}}

_RBAC = "rbac.authorization.k8s.io"
_ADMISSION = "admissionregistration.k8s.io"
_LABELS = {"app.kubernetes.io/name": NAME}


def cluster_wide(name: str, namespace: str) -> str:
    """The name of a cluster-scoped object, which installs in several namespaces must not share."""
    return name if namespace == DEFAULT_NAMESPACE else f"{name}-{namespace}"


@dataclass(frozen=True)
class Install:
    registry: Registry
    image: str = DEFAULT_IMAGE
    namespace: str = DEFAULT_NAMESPACE
    replicas: int = 2
    with_crd: bool = True
    with_webhook: bool = True
    watch_namespaces: Sequence[str] = ()
    arguments: Sequence[str] = ()
    """More flags for `kthena run`."""
    settings_file: str = ""
    """The key of the plugin settings in their Secret, which the operator creates."""
    run_as_user: int | None = DEFAULT_USER
    """`None` leaves it to the cluster, as OpenShift requires, or else to the image."""
    translate: Sequence[str] = ()

    def objects(self) -> list[Object]:
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}}
        webhook = self._webhook() if self.with_webhook else []
        crds = [crd()] * self.with_crd + self.plugin_crds()
        return [namespace, *crds, *self.access(), self._deployment(), *webhook]

    def plugin_crds(self) -> list[Object]:
        """They come whatever `with_crd` says, which is off where upstream has installed the ModelServing's."""
        brought = (
            each for installed in self.registry.all() if installed.plugin for each in installed.declarations.crds
        )
        return list({each["metadata"]["name"]: each for each in brought}.values())

    def helm_values(self) -> Object:
        return {
            "image": self.image,
            "replicas": self.replicas,
            "crd": self.with_crd,
            "webhook": self.with_webhook,
            "watchNamespaces": list(self.watch_namespaces),
            "arguments": list(self.arguments),
            "pluginSettingsFile": self.settings_file,
            "runAsUser": self.run_as_user,
            "translate": list(self.translate),
            "rules": {
                "cluster": rules(self.registry, namespaced=False),
                "namespaced": rules(self.registry, namespaced=True),
                "own": read_rules(self.registry),
                "translate": {name: translation_rules(kind) for name, kind in translating(self.registry).items()},
            },
            "pluginCrds": self.plugin_crds(),
        }

    def access(self) -> list[Object]:
        """The account, and the least that it must be allowed."""
        declared = self.helm_values()["rules"]
        namespaced = declared["namespaced"] + [rule for name in self.translate for rule in declared["translate"][name]]
        cluster, own = list(declared["cluster"]), _kept_by_name("coordination.k8s.io", "leases", NAME)
        if self.watch_namespaces:
            # Plugins look in the controller's namespace too, for presets and the like.
            own += declared["own"]
        else:
            cluster += namespaced
        if self.with_webhook:
            own += _kept_by_name("", "secrets", CERTIFICATE_SECRET)
            configuration = cluster_wide(WEBHOOK_NAME, self.namespace)
            cluster.append(_rule(_ADMISSION, "validatingwebhookconfigurations", ["get", "update"], configuration))
        return [
            _object("v1", "ServiceAccount", NAME, self.namespace),
            *self._granted(cluster_wide(NAME, self.namespace), None, cluster),
            *self._granted(f"{NAME}-own", self.namespace, own),
            *(each for served in self.watch_namespaces for each in self._granted(NAME, served, namespaced)),
        ]

    def _granted(self, name: str, namespace: str | None, allowed: list[Object]) -> list[Object]:
        kind = "Role" if namespace else "ClusterRole"
        return [
            _object(f"{_RBAC}/v1", kind, name, namespace) | {"rules": allowed},
            _object(f"{_RBAC}/v1", f"{kind}Binding", name, namespace)
            | {
                "roleRef": {"apiGroup": _RBAC, "kind": kind, "name": name},
                "subjects": [{"kind": "ServiceAccount", "name": NAME, "namespace": self.namespace}],
            },
        ]

    def flags(self) -> list[str]:
        # One replica elects too: its successor starts while it is still running.
        flags = ["--leader-elect", "--bind-address=*", f"--metrics-port={METRICS_PORT}", "--log-format=json"]
        flags += ["--enable-webhook"] * self.with_webhook
        flags += [f"--namespace={each}" for each in self.watch_namespaces]
        flags += [f"--plugin-settings={SETTINGS_FOLDER}/{self.settings_file}"] * bool(self.settings_file)
        flags += [f"--translate={each}" for each in self.translate]
        return [*flags, *self.arguments]

    def _deployment(self) -> Object:
        ports = {"metrics": METRICS_PORT} | ({"webhook": WEBHOOK_PORT} if self.with_webhook else {})
        # Python's ssl module loads keys from files alone.
        volumes: list[Object] = [{"name": "tmp", "emptyDir": {"medium": "Memory", "sizeLimit": "16Mi"}}]
        mounts: list[Object] = [{"name": "tmp", "mountPath": "/tmp"}]
        if self.settings_file:
            volumes.append({"name": "settings", "secret": {"secretName": SETTINGS_SECRET}})
            mounts.append({"name": "settings", "mountPath": SETTINGS_FOLDER, "readOnly": True})
        container = {
            "name": "controller",
            "image": self.image,
            "args": ["run", *self.flags()],
            "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
            "livenessProbe": {
                "httpGet": {"path": "/healthz", "port": "metrics"},
                "timeoutSeconds": 5,
                "failureThreshold": 6,
            },
            "readinessProbe": {
                "httpGet": {"path": "/readyz", "port": "metrics"},
                "timeoutSeconds": 5,
                "periodSeconds": 5,
            },
            "resources": RESOURCES,
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
            "volumeMounts": mounts,
        }
        spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
        pod = {
            "serviceAccountName": NAME,
            "securityContext": {
                "runAsNonRoot": True,
                **({"runAsUser": self.run_as_user} if self.run_as_user else {}),
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": _LABELS}}],
            "containers": [container],
            "volumes": volumes,
        }
        template = {"metadata": {"labels": _LABELS}, "spec": pod}
        spec = {"replicas": self.replicas, "selector": {"matchLabels": _LABELS}, "template": template}
        return _object("apps/v1", "Deployment", NAME, self.namespace) | {"spec": spec}

    def _webhook(self) -> list[Object]:
        service = {"selector": _LABELS, "ports": [{"name": "webhook", "port": 443, "targetPort": "webhook"}]}
        address = {"service": {"name": WEBHOOK_NAME, "namespace": self.namespace, "path": WEBHOOK_PATH}}
        return [
            _object("v1", "Service", WEBHOOK_NAME, self.namespace) | {"spec": service},
            self.webhook_configuration(cluster_wide(WEBHOOK_NAME, self.namespace), address),
        ]

    def webhook_configuration(self, name: str, client_config: Object) -> Object:
        hook: Object = {
            "name": f"{NAME}.{MODEL_SERVING.group}",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            # The controller is as safe without it, so its absence must not block an urgent edit.
            "failurePolicy": "Ignore",
            "timeoutSeconds": 10,
            "clientConfig": client_config,
            "rules": [
                {
                    "apiGroups": [MODEL_SERVING.group],
                    "apiVersions": [MODEL_SERVING.version],
                    "resources": [MODEL_SERVING.plural],
                    "operations": ["CREATE", "UPDATE"],
                }
            ],
        }
        if self.watch_namespaces:
            served = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": list(self.watch_namespaces)}
            hook["namespaceSelector"] = {"matchExpressions": [served]}
        return _object(f"{_ADMISSION}/v1", "ValidatingWebhookConfiguration", name, None) | {"webhooks": [hook]}


def _object(api_version: str, kind: str, name: str, namespace: str | None) -> Object:
    metadata = {"name": name, **({"namespace": namespace} if namespace else {}), "labels": _LABELS}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata}


def _rule(group: str, resource: str, verbs: list[str], name: str | None = None) -> Object:
    return {"apiGroups": [group], "resources": [resource], "verbs": verbs} | ({"resourceNames": [name]} if name else {})


def _kept_by_name(group: str, resource: str, name: str) -> list[Object]:
    # RBAC cannot confine a create to one name.
    return [_rule(group, resource, ["create"]), _rule(group, resource, ["get", "update"], name)]
