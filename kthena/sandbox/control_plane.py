"""etcd, the API server, the controller manager and the scheduler, each a real process on loopback."""

import json
import secrets
import ssl
import tempfile
import urllib.request
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path

import orjson

from kthena.controller.certificates import generate
from kthena.install.manifests import DEFAULT_NAMESPACE, NAME
from kthena.k8s.objects import Object
from kthena.sandbox.processes import Process, free_port

ADMIN = "admin"
CONTROLLER_USER = f"system:serviceaccount:{DEFAULT_NAMESPACE}:{NAME}"
# Profiles of the stock scheduler that stand in for other schedulers. They place pods one by one, with no gangs.
SCHEDULER_NAMES = ("default-scheduler", "volcano", "scheduler-plugins-scheduler")
# A Unix socket in the private folder, as etcd has no credentials of its own. It must be spelled like host:port.
_ETCD = "unix://etcd:2379"
# Nothing would give pods their accounts' tokens, or take a taint off a node.
WITHOUT_KUBELETS = "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition"
# The node lifecycle controller, for one, would find every simulated node dead.
_NEED_NO_KUBELET = (
    "--controllers=garbagecollector,podgc,namespace,resourcequota,disruption,"
    "persistentvolume-binder,pvc-protection,pv-protection"
)
_UNLIMITED = ("--kube-api-qps=2000", "--kube-api-burst=4000")


class ControlPlane:
    """`enter` goes before each command, to run it elsewhere. The API server must then be relayed to `port` here."""

    def __init__(
        self,
        binaries: Mapping[str, Path],
        folder: Path,
        api_flags: Sequence[str] = (),
        *,
        port: int = 0,
        enter: Sequence[str | Path] = (),
    ) -> None:
        self.binaries, self.folder, self._api_flags = binaries, folder, api_flags
        self.port, self.enter = port or free_port(), enter
        self.processes: dict[str, Process] = {}
        self.tokens = {user: secrets.token_urlsafe(32) for user in (ADMIN, CONTROLLER_USER)}
        self.certificate = folder / "certs" / "apiserver.crt"
        # The server makes its own serving key before it reads the signing key, so one file can be both.
        self.signing_key = folder / "certs" / "apiserver.key"
        self.client_certificate, self.client_key = folder / "client.crt", folder / "client.key"
        """They stand for the user `certificate-holder`, who has no rights."""
        self.audit_log = folder / "audit.log"
        self._audit_read = 0

    @property
    def server(self) -> str:
        return f"https://127.0.0.1:{self.port}"

    def kubeconfig(
        self, user: str = ADMIN, *, name: str = "", server: str = "", credentials: Object | None = None
    ) -> Path:
        cluster = {"server": server or self.server, "certificate-authority": str(self.certificate)}
        context = {"cluster": "sandbox", "user": user} | ({} if user == ADMIN else {"namespace": DEFAULT_NAMESPACE})
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "clusters": [{"name": "sandbox", "cluster": cluster}],
            "users": [{"name": user, "user": credentials or {"token": self.tokens[user]}}],
            "contexts": [{"name": "sandbox", "context": context}],
        }
        return self.write(f"{name or user.rpartition(':')[2]}.kubeconfig", json.dumps(config, indent=2))

    def new_requests(self) -> list[Object]:
        """The controller's audit events since the last call, oldest first. A watch counts once, when it starts."""
        with self.audit_log.open("rb") as log:
            log.seek(self._audit_read)
            whole_lines, _, _ = log.read().rpartition(b"\n")
        self._audit_read += len(whole_lines)
        events = map(orjson.loads, filter(None, whole_lines.split(b"\n")))
        return [each for each in events if (each["verb"] == "watch") == (each["stage"] == "ResponseStarted")]

    def start_storage_and_api(self) -> None:
        groups = {ADMIN: "system:masters", CONTROLLER_USER: "system:serviceaccounts"}
        self.write(
            "tokens.csv", "".join(f"{token},{user},{user},{groups[user]}\n" for user, token in self.tokens.items())
        )
        for path, pem in zip(
            (self.client_certificate, self.client_key), generate("certificate-holder", datetime.now(UTC)), strict=True
        ):
            self.write(path.name, pem.decode())
        rules = [{"level": "Metadata", "users": [CONTROLLER_USER]}, {"level": "None"}]
        policy = {"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": rules}
        self.write("audit.json", json.dumps(policy))
        peer = "unix://peer:2380"
        etcd = self.start(
            "etcd",
            *(
                "--data-dir=etcd-data",
                "--unsafe-no-fsync",
                f"--listen-client-urls={_ETCD}",
                f"--advertise-client-urls={_ETCD}",
            ),
            *(
                f"--listen-peer-urls={peer}",
                f"--initial-advertise-peer-urls={peer}",
                f"--initial-cluster=default={peer}",
            ),
        )
        etcd.wait_until((self.folder / "etcd:2379").exists)
        self.start_api_server()

    def start_api_server(self) -> None:
        key = self.signing_key
        self.start(
            "kube-apiserver",
            *(f"--etcd-servers={_ETCD}", "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
            *(f"--secure-port={self.port}", "--cert-dir=certs", "--endpoint-reconciler-type=none"),
            *("--token-auth-file=tokens.csv", "--authorization-mode=RBAC", "--anonymous-auth=false"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            *("--service-account-issuer=https://localhost", "--service-cluster-ip-range=10.96.0.0/16"),
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            *("--audit-policy-file=audit.json", f"--audit-log-path={self.audit_log}", "--audit-log-maxsize=1000"),
            *(f"--client-ca-file={self.client_certificate}", "--allow-privileged", "--profiling=false"),
            *self._api_flags,
        ).wait_until(self._is_ready)

    def start_controllers(self, manager_flags: Sequence[str] = (_NEED_NO_KUBELET,)) -> None:
        """After the CRDs are in place: the garbage collector looks for new kinds only every 30 s."""
        kubeconfig = self.kubeconfig()
        shared = ("--secure-port=0", "--leader-elect=false")
        self.start("kube-controller-manager", *shared, *_UNLIMITED, f"--kubeconfig={kubeconfig}", *manager_flags)
        scheduler = {
            "apiVersion": "kubescheduler.config.k8s.io/v1",
            "kind": "KubeSchedulerConfiguration",
            "clientConnection": {"kubeconfig": str(kubeconfig), "qps": 2000, "burst": 4000},
            "podMaxBackoffSeconds": 2,
            "profiles": [{"schedulerName": name} for name in SCHEDULER_NAMES],
        }
        self.start("kube-scheduler", *shared, f"--config={self.write('scheduler.json', json.dumps(scheduler))}")

    def start(self, program: str, *arguments: str) -> Process:
        self.processes[program] = Process(program, [*self.enter, self.binaries[program], *arguments], self.folder)
        return self.processes[program]

    def restart(self, program: str) -> None:
        old = self.processes[program]
        old.stop(kill=True)
        self.processes[program] = Process(program, old.command, self.folder)

    def stop(self) -> None:
        # The data is thrown away, so there is nothing to shut down gracefully for.
        while self.processes:
            self.processes.popitem()[1].stop(kill=True)

    def write(self, name: str, text: str) -> Path:
        path = self.folder / name
        # Another process may be reading the same file, written a moment ago.
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(text)
        Path(draft.name).replace(path)
        return path

    def _is_ready(self) -> bool:
        headers = {"Authorization": f"Bearer {self.tokens[ADMIN]}"}
        try:
            tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.certificate))
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
            for path in ("/readyz", "/api/v1/namespaces/default"):
                opener.open(urllib.request.Request(self.server + path, headers=headers), timeout=5).close()
        except OSError:
            return False
        return True
