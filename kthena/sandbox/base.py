"""What every sandbox has: a control plane, the CRDs and the controller."""

import json
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Self

from kthena.api.crd import crd
from kthena.api.names import MODEL_SERVING, Label
from kthena.client.client import ApiError
from kthena.install.manifests import DEFAULT_NAMESPACE, Install
from kthena.k8s.kinds import CRD, POD, Kind
from kthena.k8s.objects import Object, find_condition
from kthena.plugins.registry import Registry
from kthena.plugins.translator import translating
from kthena.sandbox import webhook
from kthena.sandbox.api import Api, wait_for
from kthena.sandbox.control_plane import CONTROLLER_USER, ControlPlane
from kthena.sandbox.processes import Process, kthena_command
from kthena.sandbox.stub_crds import stand_in_crds
from kthena.sandbox.volumes import provision


class BaseSandbox(ABC):
    """A context manager. The controller runs under the RBAC that `kthena manifests` prints, not as an admin."""

    def __init__(self, registry: Registry | None, webhook: bool) -> None:
        self._registry, self._webhook = registry or Registry(), webhook
        self._cleanup = ExitStack()
        self.controller: Process | None = None
        self.controller_flags: tuple[str, ...] = ()
        self._audited: list[Object] = []

    @abstractmethod
    def _control_plane(self, cleanup: ExitStack) -> ControlPlane:
        """One that is not started yet."""

    @abstractmethod
    def _start_nodes(self) -> None:
        """Also starts the scheduler and the controllers that such nodes need."""

    def __enter__(self) -> Self:
        with ExitStack() as cleanup:
            self.folder = Path(tempfile.mkdtemp(prefix="kthena-sandbox-"))
            cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
            self.plane = self._control_plane(cleanup)
            self.kubectl = self.plane.binaries["kubectl"]
            self.plane.start_storage_and_api()
            self.kubeconfig = self.plane.kubeconfig()
            self.api = Api(self.kubeconfig)
            cleanup.callback(self.api.close)
            cleanup.callback(self.stop_controller, kill=True)
            self.install_crds([crd()])
            self.admit(self._registry)
            self.api.spawn(provision(self.api.client))
            self._start_nodes()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def admit(self, registry: Registry) -> None:
        """Gives the controller the rights and CRDs that these plugins need, and stand-ins for other missing kinds."""
        plugins = [installed.plugin for installed in registry.all() if installed.plugin]
        kinds = {kind for plugin in plugins for kind in (*plugin.reads, *plugin.writes) if "." in kind.group}
        self.install_crds(Install(registry).plugin_crds())
        self._stand_in_for(kinds)
        self.api.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": DEFAULT_NAMESPACE}})
        self._admitted = registry
        self._grant(Install(registry))

    def _grant(self, install: Install) -> None:
        for each in install.access():
            self.api.apply(each)

    def _allow_translating(self, flags: Sequence[str]) -> None:
        words = re.findall(r"--translate[= ](\S+)", " ".join(map(str, flags)))
        kinds = {name: kind for name, kind in translating(self._admitted).items() if name in ",".join(words).split(",")}
        if kinds:
            self._stand_in_for(kinds.values())
            self._grant(Install(self._admitted, translate=list(kinds)))

    def _stand_in_for(self, kinds: Iterable[Kind]) -> None:
        self.install_crds(stand_in_crds(kind for kind in kinds if not self._serves(kind)))

    def _serves(self, kind: Kind) -> bool:
        try:
            self.api.run(self.api.client.request("GET", kind.path(), params={"limit": "1"}))
        except ApiError as error:
            if error.status != 404:
                raise
            return False
        return True

    def install_crds(self, definitions: Sequence[Object]) -> None:
        """Creates them, or replaces those of the same name, and waits until they are served."""
        for definition in definitions:
            name = definition["metadata"]["name"]
            if self.api.get(CRD, name) is None:
                self.api.create(definition)
            else:
                self.api.patch(CRD, name, [{"op": "replace", "path": "/spec", "value": definition["spec"]}])
        for name in (definition["metadata"]["name"] for definition in definitions):
            wait_for(partial(self._is_established, name), f"the CRD {name}")

    def _is_established(self, name: str) -> bool:
        return (find_condition(self.api.get(CRD, name) or {}, "Established") or {}).get("status") == "True"

    def start_controller(self, *flags: str, wait: bool = True) -> Process:
        """Runs `kthena run` with these flags, in place of the controller that is running."""
        self.stop_controller()
        self.controller_flags = flags
        self._allow_translating(flags)
        # Flags that decide about the webhook themselves have the last word.
        with_webhook = self._webhook and not any("enable-webhook" in str(flag) for flag in flags)
        served = webhook.register(self.api, self.plane, self._registry) if with_webhook else []
        command = kthena_command("run", "--kubeconfig", self.plane.kubeconfig(CONTROLLER_USER), *served, *flags)
        controller = self.controller = Process("controller", [*self.plane.enter, *command], self.folder, cwd=Path.cwd())
        if wait:
            controller.wait_until(lambda: "reconciling ModelServings" in controller.output())
        if wait and with_webhook:
            controller.wait_until(lambda: webhook.is_called(self.api))
        return controller

    def stop_controller(self, *, kill: bool = False) -> None:
        if self.controller is not None:
            self.controller.stop(kill=kill)
            self.controller = None

    def controller_requests(self) -> list[Object]:
        """The API server's audit events for the controller, oldest first. A watch counts once, when it starts."""
        self._audited += self.plane.new_requests()
        return list(self._audited)

    def pods(self, name: str, namespace: str = "default") -> list[Object]:
        """The pods of the ModelServing of that name, sorted by name."""
        return self.api.list(POD, namespace, {Label.NAME: name})

    def wait_until_available(self, name: str, namespace: str = "default", timeout: float = 30) -> Object:
        """Waits until the ModelServing has all its groups, ready and on its present spec, and returns it."""
        seen: Object = {}

        def available() -> Object | None:
            nonlocal seen
            seen = self.api.get(MODEL_SERVING, name, namespace) or {}
            status = seen.get("status", {})
            counts = {status.get(key) for key in ("replicas", "availableReplicas", "updatedReplicas")}
            current = seen and status.get("observedGeneration") == seen["metadata"]["generation"]
            valid = (find_condition(seen, "SpecValid") or {}).get("status") == "True"
            return seen if current and valid and counts == {seen["spec"]["replicas"]} else None

        try:
            return wait_for(available, f"{namespace}/{name} to be available", timeout)
        except TimeoutError as error:
            raise TimeoutError(f"{error}; its status is {json.dumps(seen.get('status'), indent=1)}") from None
