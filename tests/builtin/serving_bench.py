"""A cluster in memory for the routing plugins, in which the test plays the kubelets, the pickers and the gateway."""

from kthena import Kind, Label, Plugin, Step, find_condition, hookimpl
from kthena.k8s.kinds import POD
from kthena.k8s.objects import merge_patch
from kthena.offline.simulator import Simulator
from kthena.plugins.cluster import StaticSource
from kthena.plugins.operator_settings import OperatorChoices
from kthena.plugins.registry import Registry
from kthena.sandbox.pod_status import running_status
from tests.support.specs import plugin, role, template

ACCOUNT = Kind("v1", "ServiceAccount", "serviceaccounts")
DEPLOYMENT = Kind("apps/v1", "Deployment", "deployments")
GATEWAY = Kind("gateway.networking.k8s.io/v1", "Gateway", "gateways")
HTTP_ROUTE = Kind("gateway.networking.k8s.io/v1", "HTTPRoute", "httproutes")
POOL = Kind("inference.networking.k8s.io/v1", "InferencePool", "inferencepools")
ALPHA_POOL = Kind("inference.networking.x-k8s.io/v1alpha2", "InferencePool", "inferencepools")
MODEL_ROUTE = Kind("networking.serving.volcano.sh/v1alpha1", "ModelRoute", "modelroutes")
MODEL_SERVER = Kind("networking.serving.volcano.sh/v1alpha1", "ModelServer", "modelservers")

ROUTE = "llm-kthena-route"
PICKER = "llm-kthena-router-scheduler"
SHARED_POOL = "llm-inference-pool"
SHARED_SERVICE = "llm-kthena-workload-svc"


class Hold(Plugin):
    """Holds a rollout at these numbers of groups, newest revision first."""

    counts: list[int]

    @hookimpl
    def steer_rollout(self, rollout):
        return Step(counts=dict(zip(rollout.revisions, self.counts, strict=False)), keep=rollout.revisions)


class FirstWorkerServes(Plugin):
    @hookimpl
    def on_pod_create(self, pod, ctx):
        if ctx.worker_index == 1:
            pod["metadata"]["labels"][Label.TAKES_REQUESTS] = "true"


def route(**config):
    return plugin("gateway-route", **{"gateways": [{"name": "gw"}], **config})


def picker(**config):
    return plugin("endpoint-picker", **config)


def hold(*counts):
    return plugin("hold", counts=list(counts))


def split_roles(image="app:v1", **decode):
    return role("prefill", pod=template(image)), role("decode", pod=template(image, **decode))


def other(kind, name, namespace="default", metadata=None, **payload):
    metadata = {"name": name, "namespace": namespace, **(metadata or {})}
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, **payload}


def entry(condition_type, status="True", reason="Fine", **fields):
    stamp = {"message": "", "lastTransitionTime": "2026-01-01T00:00:00Z"}
    return {"type": condition_type, "status": status, "reason": reason, **stamp, **fields}


def parent(*conditions, **reference):
    return {"parentRef": {"name": "gw", **reference}, "controllerName": "example.com/gw", "conditions": [*conditions]}


def accepted(**fields):
    return {"parents": [parent(entry("Accepted", **fields), entry("ResolvedRefs", **fields))]}


def programmed_gateway():
    return other(GATEWAY, "gw", status={"conditions": [entry("Programmed")]})


def weights(http_route, rule=0):
    return {each["name"]: each["weight"] for each in http_route["spec"]["rules"][rule]["backendRefs"]}


def verdict(holder, condition_type):
    """The status and the reason, of a `Rendered` or a `Bench`."""
    found = find_condition({"status": holder.status}, condition_type)
    return found and (found["status"], found["reason"])


def message(holder, condition_type):
    return find_condition({"status": holder.status}, condition_type)["message"]


class Bench(Simulator):
    """Pods turn ready unless they are in `unready`. Nothing else gets a status until the test gives it one."""

    def __init__(self, settings=None, plugins=None):
        choices = {name: OperatorChoices.model_validate(each) for name, each in (settings or {}).items()}
        helpers = {"hold": Hold, "first-worker-serves": FirstWorkerServes}
        super().__init__(Registry(helpers | (plugins or {}), choices=choices), now=1_800_000_000)
        self.unready = set()

    def up(self, manifest, objects=(), absent=()):
        self.apply(manifest, StaticSource(objects, absent))
        self.settle()
        return self

    def _write(self, write):
        if write.verb in ("create", "update") and write.kind != POD:
            old = self.get(write.kind, write.name) if write.verb == "update" else {"metadata": {}}
            generation = old["metadata"].get("generation", 0) + (old.get("spec") != write.body.get("spec"))
            write.body["metadata"]["generation"] = generation
        super()._write(write)

    def _start_pods(self):
        changing = [pod for pod in self.world.pods() if pod.ready == (pod.name in self.unready)]
        for pod in changing:
            self._put(POD, pod.body | {"status": running_status(pod.body, ready=not pod.ready)})
        return bool(changing)

    def patch(self, kind, name, **patch):
        self._put(kind, merge_patch(self.get(kind, name), patch))
        self.settle()

    def rest(self):
        """Settles, but lets no time pass."""
        for made in self.plans():
            if (
                not made.writes
                and not made.effects.calls
                and all(pod.ready != (pod.name in self.unready) for pod in self.world.pods())
            ):
                break

    def report(self, kind, name, status):
        self._put(kind, self.get(kind, name) | {"status": status})
        self.rest()

    def accept_route(self, **fields):
        generation = self.get(HTTP_ROUTE, ROUTE)["metadata"]["generation"]
        self.report(HTTP_ROUTE, ROUTE, accepted(observedGeneration=generation, **fields))

    def start_picker(self, revision=None, replicas=1):
        name = f"llm-{revision}-kthena-router-scheduler" if revision else PICKER
        self.patch(DEPLOYMENT, name, status={"availableReplicas": replicas})

    def get(self, kind, name):
        return self.world.body(kind, name)

    def names(self, kind):
        return sorted(self.world.children(kind))

    def uids(self):
        return {pod.name: pod.uid for pod in self.world.pods()}

    def selected(self, selector):
        pods = (pod for pod in self.world.pods() if selector.items() <= pod.body["metadata"]["labels"].items())
        return sorted(pod.name for pod in pods)

    def pods_of(self, revision):
        return self.selected({Label.REVISION: revision})

    def weights(self, rule=0):
        return weights(self.get(HTTP_ROUTE, ROUTE), rule)

    @property
    def status(self):
        return self.serving["status"]

    @property
    def revision(self):
        return self.status["updateRevision"]
