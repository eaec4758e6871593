"""One test's namespace on the shared control plane."""

import subprocess
import uuid
from contextlib import ExitStack, suppress

from kthena import MODEL_SERVING, Kind, Label, find_condition
from kthena.api import names
from kthena.api.crd import crd
from kthena.client.client import ApiError
from kthena.k8s.kinds import CONFIG_MAP, CRD, EVENT, POD
from kthena.sandbox.pod_status import running_status, waiting_status
from kthena.sandbox.processes import kthena_command
from kthena.state.record import annotations_digest
from kthena.state.record_format import decode
from kthena.testing import wait_for
from tests.support.history import PodHistory
from tests.support.plugins import FLAGS
from tests.support.specs import role, serving

SERVICE = Kind("v1", "Service", "services")
QUOTA = Kind("v1", "ResourceQuota", "resourcequotas")
POD_GROUP = Kind("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")


def kthena(*arguments, stdin=None, **options):
    return subprocess.run(
        kthena_command(*arguments), input=stdin, capture_output=True, text=True, timeout=120, **options
    )


def image(pod):
    return pod["spec"]["containers"][0]["image"]


class Site:
    """Methods act on the ModelServing `llm` unless they are given another name."""

    patience, every = 30, 0.02
    controller_flags = FLAGS
    plain_pod = None
    _has_deleted_crd = False

    def __init__(self, sandbox, namespace=None):
        self.box, self.api = sandbox, sandbox.api
        self.namespace = namespace or f"test-{uuid.uuid4().hex[:8]}"
        self.cleanup = ExitStack()
        self.api.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": self.namespace}})

    def close(self):
        for each in self.list(MODEL_SERVING):
            # Its owner's deletion may have taken it meanwhile.
            with suppress(ApiError):
                self.delete(MODEL_SERVING, each["metadata"]["name"])
        # Frees the GPUs at once, even of pods that are stuck on purpose.
        self.api.run(self.api.client.request("DELETE", POD.path(self.namespace), {"gracePeriodSeconds": 0}))
        self.cleanup.close()
        if self._has_deleted_crd:
            # The garbage collector would not watch that kind again for up to 30 s, and later tests rely on it.
            self.box.plane.restart("kube-controller-manager")

    # Objects

    def apply(self, obj):
        metadata = {key: value for key, value in obj["metadata"].items() if key != "namespace"}
        return self.api.apply(obj | {"metadata": metadata}, self.namespace)

    def get(self, kind=MODEL_SERVING, name="llm"):
        return self.api.get(kind, name, self.namespace)

    def list(self, kind, labels=None):
        return self.api.list(kind, self.namespace, labels)

    def names(self, kind):
        return [each["metadata"]["name"] for each in self.list(kind)]

    def patch(self, kind, name, patch, subresource=""):
        return self.api.patch(kind, name, patch, self.namespace, subresource)

    def delete(self, kind, name, **options):
        self.api.delete(kind, name, self.namespace, **options)

    def annotate(self, key, value, name="llm"):
        self.patch(MODEL_SERVING, name, {"metadata": {"annotations": {key: value}}})

    def scale(self, replicas, name="llm"):
        self.patch(MODEL_SERVING, name, {"spec": {"replicas": replicas}}, "scale")

    def pods(self, name="llm"):
        return {pod["metadata"]["name"]: pod for pod in self.box.pods(name, self.namespace)}

    def uids(self, name="llm"):
        return {key: pod["metadata"]["uid"] for key, pod in self.pods(name).items()}

    def images(self, name="llm"):
        return {key: image(pod) for key, pod in self.pods(name).items()}

    def in_traffic(self):
        """The names of the pods that carry the serving label."""
        return [pod["metadata"]["name"] for pod in self.list(POD, {Label.SERVING: "true"})]

    def groups(self, name="llm"):
        return sorted(
            {int(pod["metadata"]["labels"][Label.GROUP_NAME].rpartition("-")[2]) for pod in self.pods(name).values()}
        )

    def status(self, name="llm"):
        return self.get(name=name).get("status", {})

    def record(self, name="llm"):
        found = self.get(CONFIG_MAP, names.record_name(name))
        return found and decode(found)

    def events(self, reason=None):
        return [
            event
            for event in self.list(EVENT)
            if reason in (None, event.get("reason")) and event["involvedObject"]["kind"] == MODEL_SERVING.kind
        ]

    # Waiting

    def up(self, manifest):
        """Applies a ModelServing and waits until all its groups are available and updated."""
        self.apply(manifest)
        return self.available(manifest["metadata"]["name"])

    def available(self, name="llm"):
        self.seen(name)
        return self.box.wait_until_available(name, self.namespace, self.patience)

    def seen(self, name="llm"):
        """Waits until the controller has acted once on the present spec and annotations."""

        def acted():
            now, record = self.get(name=name), self.record(name)
            annotations = annotations_digest(now["metadata"].get("annotations", {}))
            observed = now.get("status", {}).get("observedGeneration") == now["metadata"]["generation"]
            return observed and record and record.annotations == annotations

        self.until(acted, "the controller to see the edit", name)

    def settled(self, name="llm"):
        """Waits until the controller has planned on everything that has happened so far, and has acted on it.

        It is how a test shows that something does not happen. Pod events come in order, so once a new
        ModelServing's pods are seen ready, earlier changes to pods have been seen too.
        """
        self._pass_by()
        # Passes are serial, so the first is over when the second has written the record.
        for value in ("set", None):
            self.annotate(f"{names.PREFIX}test-marker", value, name)
            self.seen(name)

    def until(self, condition, what="the condition", name="llm", timeout=None, every=None):
        try:
            return wait_for(condition, what, timeout or self.patience, every or self.every)
        except TimeoutError as error:
            log = self.box.controller.output()[-3000:] if self.box.controller else ""
            state = f"status: {(self.get(name=name) or {}).get('status')}\npods: {self.images(name)}\nlog: {log}"
            raise AssertionError(f"{error}\n{state}") from None

    def condition(self, condition_type, status, reason=None, name="llm"):
        """Waits for the condition, on the present generation, and returns it."""

        def holds():
            now = self.get(name=name)
            found = find_condition(now, condition_type) or {}
            fresh = found.get("observedGeneration") == now["metadata"]["generation"]
            return fresh and found["status"] == str(status) and reason in (None, found["reason"]) and found

        return self.until(holds, f"{condition_type}={status} {reason or ''}", name)

    def event(self, reason):
        return self.until(lambda: self.events(reason), f"the event {reason}")[-1]

    def history(self):
        history = PodHistory(self.api, self.namespace)
        self.cleanup.callback(history.close)
        return history

    # Pods

    def set_status(self, pod, status):
        """Replaces the status, as a kubelet does."""
        self.patch(POD, pod, [{"op": "replace", "path": "/status", "value": status}], "status")

    def bound(self, pod):
        return self.until(
            lambda: (found := self.get(POD, pod)) and found["spec"].get("nodeName") and found, f"{pod} to be bound"
        )

    def set_ready(self, pod, ready=True):
        self.set_status(pod, running_status(self.bound(pod), ready=ready))

    def waiting(self, pod, reason):
        return waiting_status(self.bound(pod), reason)

    def limit_pods(self, count):
        self.apply(
            {"apiVersion": "v1", "kind": QUOTA.kind, "metadata": {"name": "pods"}, "spec": {"hard": {"pods": count}}}
        )
        self.until(lambda: self.get(QUOTA, "pods").get("status", {}).get("hard") == {"pods": str(count)}, "the quota")

    def limit_revisions(self, count):
        hard = {"count/controllerrevisions.apps": str(count)}
        self.apply({"apiVersion": "v1", "kind": QUOTA.kind, "metadata": {"name": "revisions"}, "spec": {"hard": hard}})

        def in_force():
            status = self.get(QUOTA, "revisions").get("status", {})
            return status.get("hard") == hard and status.get("used")

        self.until(in_force, "the quota")

    def replace_pod(self, pod):
        """Deletes it, and waits until its successor is Ready."""
        old = self.get(POD, pod)["metadata"]["uid"]
        self.delete(POD, pod)

        def replaced():
            new = self.get(POD, pod)
            return (
                new and new["metadata"]["uid"] != old and (find_condition(new, "Ready") or {}).get("status") == "True"
            )

        self.until(replaced, f"{pod} to be replaced")

    def crash(self, pod, **how):
        self.box.crash(pod, self.namespace, **how)

    # The controller and the cluster. These are put back when the test ends.

    def start_controller(self, *flags, wait=True):
        self._restore_controller()
        return self.box.start_controller(*self.controller_flags, *flags, wait=wait)

    def stop_controller(self, *, kill=False):
        self._restore_controller()
        self.box.stop_controller(kill=kill)

    def _restore_controller(self):
        def restore():
            if (
                self.box.controller is None
                or self.box.controller.exit_code is not None
                or self.box.controller_flags != self.controller_flags
            ):
                self.box.start_controller(*self.controller_flags)

        self.cleanup.callback(restore)

    def use_crd(self, definition):
        """Puts this CRD in the place of the one that is installed."""
        name = definition["metadata"]["name"]
        before = crd() if name == MODEL_SERVING.resource else self.api.get(CRD, name)
        self._replace_crd(definition)
        if before is not None:
            self.cleanup.callback(self._replace_crd, _definition(before))

    def remove_crd(self, kind):
        before = self.api.get(CRD, kind.resource)
        self._delete_crd(kind.resource)
        self.cleanup.callback(self._replace_crd, _definition(before))

    def _replace_crd(self, definition):
        try:
            self.box.install_crds([definition])
        except ApiError:
            # Some edits, such as dropping a stored version, need a fresh start.
            self._delete_crd(definition["metadata"]["name"])
            self.box.install_crds([definition])

    def _delete_crd(self, name):
        self._has_deleted_crd = True
        self.api.delete(CRD, name)
        wait_for(lambda: self.api.get(CRD, name) is None, f"the CRD {name} to go")

    def requests(self):
        """The controller's requests in this namespace, from the audit log."""
        return [
            each
            for each in self.box.controller_requests()
            if each.get("objectRef", {}).get("namespace") == self.namespace
        ]

    def count(self, verb, kind):
        return sum((each["verb"], each["objectRef"]["resource"]) == (verb, kind.plural) for each in self.requests())

    def requests_after_touching_pods(self, name="llm"):
        """What a settled ModelServing costs when its pods change in a way that does not matter."""
        self.settled(name)
        self._pass_by()
        before = len(self.requests())
        for pod in self.pods(name):
            self.patch(POD, pod, {"metadata": {"annotations": {"example.com/touched": "yes"}}})
        self._pass_by()
        return [f"{each['verb']} {each['requestURI']}" for each in self.requests()[before:]]

    def _pass_by(self):
        """Brings up a ModelServing elsewhere, down to its last event, by when earlier work has been done too."""
        other = type(self)(self.box)
        other.up(serving(role(pod=self.plain_pod)))
        other.event("RoleRunning")
        other.close()

    def kthena(self, *arguments):
        return kthena(*arguments, "--kubeconfig", self.box.kubeconfig, "-n", self.namespace)


def _definition(stored):
    metadata = {key: stored["metadata"][key] for key in ("name", "annotations") if key in stored["metadata"]}
    return {"apiVersion": CRD.api_version, "kind": CRD.kind, "metadata": metadata, "spec": stored["spec"]}
