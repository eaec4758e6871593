"""`kthena status` against a real API server. tests/unit/test_status_text.py covers what it prints."""

import threading

from kthena.client.client import Client
from kthena.k8s.kinds import POD
from tests.support.specs import role, serving, template
from tests.unit.command_line import kthena

POD_NAME = "llm-1-server-0-0"


def test_listing_explaining_and_completing(site, neighbour, monkeypatch):
    def run(*arguments):
        return kthena("--kubeconfig", site.box.kubeconfig, "-n", site.namespace, *arguments)

    def rows(*arguments):
        return [line.split() for line in run("status", *arguments).out.splitlines()]

    assert run("status") == (0, "", f"There is no ModelServing in namespace {site.namespace}.\n")
    assert run("status", "-o", "json").json == []

    gpu = template("example.com/team/app:v1", resources={"limits": {"nvidia.com/gpu": 2}})
    site.apply(serving(name="alpha"))
    neighbour.apply(serving(role(pod=template("app:v7"))))
    site.up(serving(role(pod=gpu), replicas=2, group={"restartGracePeriodSeconds": 600}))
    site.condition("Reconciling", False, "Settled", "alpha")
    neighbour.condition("Reconciling", False, "Settled")
    site.crash(POD_NAME, message="last words")
    site.condition("PodsHealthy", False)

    assert rows() == [
        ["NAME", "STATE", "GROUPS", "IMAGE", "DEVICES", "ROLLOUT", "TROUBLE"],
        ["llm", "Recovering", "1/2", "app:v1", "4", "gpu", "2/2", "updated", "ContainerFailed", "(1)"],
        ["alpha", "Settled", "1/1", "app:v1", "-", "1/1", "updated", "-"],
    ]

    paths, request = [], Client.request

    def counted(client, method, path, *arguments, **options):
        # The sandbox makes requests in this process too, on its own thread.
        paths.extend([path] * (threading.current_thread() is threading.main_thread()))
        return request(client, method, path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "request", counted)
        everywhere = rows("-A")
    assert [neighbour.namespace, "llm", "Settled", "1/1", "app:v7", "-", "1/1", "updated", "-"] in everywhere
    assert [site.namespace, "llm", "Recovering"] in [row[:3] for row in everywhere]
    assert sorted(path.rpartition("/")[2] for path in paths) == ["configmaps", "modelservings", "modelservings", "pods"]

    about = {"kind": "Pod", "name": POD_NAME, "namespace": site.namespace, "fieldPath": "spec.containers{main}"}
    kill = {"type": "Normal", "reason": "Killing", "message": "Container main failed liveness probe, will be restarted"}
    about["uid"] = site.get(POD, POD_NAME)["metadata"]["uid"]
    site.apply({"apiVersion": "v1", "kind": "Event", "metadata": {"name": "kill"}, "involvedObject": about, **kill})
    shown = run("status", "modelserving/llm", "-o", "json").json
    (pod,) = shown["groups"][1]["roles"][0]["pods"]
    assert (pod["state"], pod["log"], shown["failures"][0]["node"]) == (
        "LivenessProbeFailed",
        "last words",
        pod["node"],
    )
    assert shown["devices"] == {"nvidia.com/gpu": 4} and shown["images"] == ["example.com/team/app:v1"]

    # Simulated nodes have no kubelet to ask.
    assert run("logs", "msv/llm", "--failing").errors[-1] == "1 of 1 logs could not be read"

    words = f"kthena --kubeconfig {site.box.kubeconfig} -n {site.namespace} rollout undo msv/"
    for key, value in {"_KTHENA_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": "7"}.items():
        monkeypatch.setenv(key, value)
    assert kthena().out.split() == ["msv/alpha", "msv/llm"]
