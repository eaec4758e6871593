"""One test's namespace on the real node, and the pods that the tests run there."""

from pathlib import Path

from kthena.k8s.kinds import POD
from kthena.sandbox.real.images import BUSYBOX
from tests.e2e.images import KTHENA
from tests.support.load import ask
from tests.support.programs import kubectl
from tests.support.site import Site
from tests.support.specs import template

# Process 1 ignores SIGTERM unless it has a handler, and a shell runs one only between commands or in `wait`.
STAY = "trap 'exit 0' TERM; sleep 9999 & wait"
GATEWAY = {
    "apiVersion": "gateway.networking.k8s.io/v1",
    "kind": "Gateway",
    "metadata": {"name": "gw"},
    "spec": {"gatewayClassName": "traefik", "listeners": [{"name": "http", "protocol": "HTTP", "port": 80}]},
}


def shell(script=STAY, name="main", **fields):
    return {"name": name, "image": BUSYBOX, "command": ["sh", "-c", script], **fields}


def pod_of(*containers, **spec):
    return {"spec": {"containers": list(containers) or [shell()], **spec}}


def until_told(exit_code):
    """A script that exits once /tmp/exit exists. A restarted container has a new /tmp."""
    return f"trap 'exit 0' TERM; until [ -e /tmp/exit ]; do sleep 0.1; done; exit {exit_code}"


def passes(command, **fields):
    """A probe."""
    return {"exec": {"command": ["sh", "-c", command]}, "periodSeconds": 1, "timeoutSeconds": 5, **fields}


def engine(version):
    """A pod of the stand-in engine, whose answers name this version as their model. It needs `kthena_image`."""
    source = Path(__file__).with_name("engine.py").read_text()
    probe = {"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1, "timeoutSeconds": 5}
    return template(KTHENA, command=["python", "-c", source, version], readinessProbe=probe)


class RealSite(Site):
    """Real pods take seconds, so it waits longer, and asks less often."""

    patience, every = 120, 0.1
    controller_flags = ()
    plain_pod = pod_of()

    def kubectl(self, *arguments, **options):
        return kubectl(self.box, f"--namespace={self.namespace}", *arguments, **options)

    def run_in(self, pod, script, container="main"):
        return self.kubectl("exec", pod, f"--container={container}", "--", "sh", "-c", script)

    def touch(self, pod, path, container="main"):
        """For a file that ends the container, and perhaps this command with it."""
        try:
            self.run_in(pod, f"touch {path}", container)
        except AssertionError as error:
            if "exit code 137" not in str(error):
                raise

    def container_status(self, pod, name="main"):
        status = (self.get(POD, pod) or {}).get("status", {})
        statuses = (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ()))
        return next((each for each in statuses if each["name"] == name), {})

    def chat_url(self, prefix=None, name="llm"):
        """Waits until it answers: a gateway reports a route as accepted a moment before it uses it."""
        url = f"{self.box.gateway_url}{prefix or f'/{self.namespace}/{name}'}/v1/chat/completions"
        self.condition("Ready", True, name=name)
        self.until(lambda: ask(url, max_tokens=1).verdict == "whole", "the gateway to answer", name)
        return url
