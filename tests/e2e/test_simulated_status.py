"""The simulated nodes report what a real kubelet does. Most other tests rest on that."""

import pytest

from kthena.k8s.kinds import POD
from kthena.sandbox import pod_status
from kthena.sandbox.pod_status import crashed_status, creating_status, exited_status, started_status, stopped_status
from tests.e2e.real_site import passes, pod_of, shell, until_told

MISSING = f"127.0.0.1:1/{pod_status.MISSING_IMAGE}:v1"
INIT = [shell("true", "fetch"), shell(name="proxy", restartPolicy="Always")]
EXITS = until_told(3)


def essence(status):
    """All that the simulation reports, less times, addresses, ids and free text."""

    def state(value):
        return {kind: (each.get("reason"), each.get("exitCode"), "startedAt" in each) for kind, each in value.items()}

    def parts(container):
        # Of two dead containers the kubelet removes the older, before or after it reports. `lastState` goes with it.
        return ["state"] if "terminated" in container.get("state", {}) else ["state", "lastState"]

    def containers(key):
        fields = ("name", "ready", "started", "restartCount")
        return [
            {field: each[field] for field in fields} | {part: state(each.get(part, {})) for part in parts(each)}
            for each in status.get(key, ())
        ]

    conditions = {each["type"]: (each["status"], each.get("reason")) for each in status.get("conditions", ())}
    return [status["phase"], conditions, containers("initContainerStatuses"), containers("containerStatuses")]


class Twins:
    """A real pod, and its simulated twin."""

    def __init__(self, site, template):
        self._site, self._history, self._matched = site, site.history(), 0
        self._simulated = site.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **template})

    def agree_on(self, step):
        """Takes a step in the simulation, and waits for the real pod to report the same, after its last match."""
        self._simulated["status"] = step(self._simulated)
        expected = essence(self._simulated["status"])

        def reported():
            return [essence(pod["status"]) for state in self._history.states() for pod in state][self._matched :]

        try:
            self._site.until(lambda: expected in reported(), timeout=45)
        except AssertionError:
            assert reported()[-1] == expected
        self._matched += reported().index(expected)

    def agree_on_the_end(self):
        self._site.delete(POD, "pod")
        self.agree_on(stopped_status)


def exited(pod):
    return exited_status(pod, 3, "Error", "")


@pytest.mark.parametrize("init", [[], INIT], ids=["plain", "with-init-containers"])
def test_a_start_a_crash_a_restart_a_second_crash_and_a_stop(site, init):
    twins = Twins(site, pod_of(shell(EXITS), shell(name="helper"), initContainers=init))
    twins.agree_on(creating_status)
    twins.agree_on(started_status)
    for _ in range(2):
        site.touch("pod", "/tmp/exit")
        twins.agree_on(exited)
        twins.agree_on(started_status)
    twins.agree_on_the_end()


def test_a_crash_loop(site):
    twins = Twins(site, pod_of(shell(EXITS)))
    twins.agree_on(started_status)
    for restarts in (0, 1):
        site.until(lambda: site.container_status("pod").items() >= {"restartCount": restarts, "started": True}.items())  # noqa: B023
        site.touch("pod", "/tmp/exit")
    site.until(lambda: site.container_status("pod").items() >= {"restartCount": 1, "started": False}.items())
    # The kubelet reports its back-off when it next looks at the pod, which an edit brings forward.
    site.patch(POD, "pod", {"metadata": {"annotations": {"look": "again"}}})
    twins.agree_on(lambda pod: crashed_status(pod, 3, "Error", ""))
    twins.agree_on(started_status)


def test_a_crash_that_is_not_restarted(site):
    twins = Twins(site, pod_of(shell(EXITS), restartPolicy="Never"))
    twins.agree_on(started_status)
    site.touch("pod", "/tmp/exit")
    twins.agree_on(exited)


def test_a_failing_readiness_probe(site):
    twins = Twins(site, pod_of(shell(readinessProbe=passes("false")), initContainers=INIT))
    twins.agree_on(lambda pod: pod_status.running_status(pod, ready=False))
    twins.agree_on_the_end()


@pytest.mark.parametrize(
    "template",
    [
        pod_of(shell(image=MISSING), shell(name="helper"), initContainers=INIT),
        pod_of(initContainers=[shell("true", "fetch", image=MISSING)]),
    ],
    ids=["container", "init-container"],
)
def test_an_image_that_cannot_be_pulled(site, template):
    twins = Twins(site, template)
    twins.agree_on(started_status)
    twins.agree_on_the_end()
