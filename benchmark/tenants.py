"""What one tenant's doings cost its neighbour, and the controller's memory."""

import asyncio
import socket
from collections.abc import Awaitable, Callable
from statistics import median

from benchmark import workload
from benchmark.contenders import Controller
from benchmark.rig import NAMESPACES, Rig
from benchmark.scenarios import SAMPLES, Figures, role_replaced, warmed_up
from benchmark.workload import OLD_IMAGE
from kthena import CONFIG_MAP, MODEL_SERVING, POD
from kthena.controller.certificates import WEBHOOK_CONFIGURATION
from kthena.k8s.objects import Object, find_condition
from kthena.sandbox.processes import kthena_command

OTHER = "other"


async def _create(rig: Rig, manifest: Object) -> None:
    await rig.client.create(MODEL_SERVING, OTHER, manifest | {"metadata": {"name": manifest["metadata"]["name"]}})


async def hanging_webhook(rig: Rig, silent_port: int) -> None:
    """Each of 40 ModelServings' pods waits 20 s for an admission webhook."""
    webhook = {
        "name": "silent.example.com",
        "clientConfig": {"url": f"https://127.0.0.1:{silent_port}/"},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}],
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": OTHER}},
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 20,
    }
    await rig.client.create(WEBHOOK_CONFIGURATION, None, {"metadata": {"name": "silent"}, "webhooks": [webhook]})
    await rig.quiet()
    await asyncio.gather(*(_create(rig, workload.model_serving(f"stuck{n}", 1, OLD_IMAGE)) for n in range(40)))


async def largest_group(rig: Rig, _: int) -> None:
    """As many pods in a group, and as many entries in the chain, as the limits allow."""
    manifest = workload.model_serving("huge", 1, OLD_IMAGE, workload.trivial_chain(64))
    manifest["spec"]["template"]["roles"][1]["workerReplicas"] = 4997
    await _create(rig, manifest)


async def scale_in_mid_stage(rig: Rig, _: int) -> None:
    """From 4 groups to 50,000 pods, while a staged rollout waits."""
    manifest = workload.model_serving("staged", 4, OLD_IMAGE)
    manifest["spec"]["plugins"] = [{"name": "progressive-rollout"}]
    await _create(rig, manifest)
    await rig.quiet()
    edit = workload.model_serving("staged", 4, workload.NEW_IMAGE)["spec"]
    for spec in (edit, {"replicas": 50_000 // workload.GROUP_PODS}):
        await rig.quiet()
        await rig.client.patch(MODEL_SERVING, OTHER, "staged", {"spec": spec})


async def beside(trouble: Callable[[Rig, int], Awaitable[None]]) -> Figures:
    """A neighbour's lost pod is replaced, first on a calm cluster and then beside the trouble."""
    command = kthena_command("run", "--leader-elect", workload.TRIVIAL_PLUGIN)
    with socket.create_server(("127.0.0.1", 0), backlog=1000) as silent:
        async with warmed_up(lambda rig: Controller(rig, command)) as subject:
            rig = subject.rig
            await rig.client.create(NAMESPACES, None, {"metadata": {"name": OTHER}})
            calm = [await role_replaced(rig, "warm", group) for group in range(SAMPLES)]
            await trouble(rig, silent.getsockname()[1])
            busy = [await role_replaced(rig, "warm", turn % SAMPLES, rest=0.5) for turn in range(4 * SAMPLES)]
            for each in await rig.client.list(MODEL_SERVING, OTHER):
                if (valid := find_condition(each, "SpecValid")) and valid["status"] != "True":
                    raise RuntimeError(f"{trouble.__name__} was refused, and so was no trouble: {valid['message']}")
            return {"calm": median(calm), "worst": max(busy), "memory": subject.peak_mib()}


async def memory() -> Figures:
    """The MiB that the peak grows by: for a preset beside 100 MB of others' data, then for 400 edits of 100 KB."""
    async with warmed_up(lambda rig: Controller(rig, kthena_command("run"))) as subject:
        rig, namespace = subject.rig, workload.NAMESPACE
        for index in range(200):
            body = {"metadata": {"name": f"data{index}"}, "data": {"text": "x" * 500_000}}
            await rig.client.create(CONFIG_MAP, namespace, body)
        await rig.client.create(CONFIG_MAP, namespace, {"metadata": {"name": "house"}, "data": {"plugins": "[]"}})
        before, manifest = subject.peak_mib(), workload.model_serving("edited", 1, OLD_IMAGE)
        manifest["spec"]["plugins"] = [{"name": "preset", "config": {"name": "house"}}]
        await rig.client.create(MODEL_SERVING, namespace, manifest)
        await rig.until(lambda: rig.counts["edited", POD.kind] == workload.GROUP_PODS)
        with_preset = subject.peak_mib()
        for edit in range(400):
            entry = {"name": "demo-pod-tweaks", "config": {"annotations": {"text": f"{edit}" + "x" * 100_000}}}
            patch = {"spec": {"replicas": 0, "plugins": [entry]}}
            generation = (await rig.client.patch(MODEL_SERVING, namespace, "edited", patch))["metadata"]["generation"]
            await rig.until(lambda: rig.counts["edited", f"observed {generation}"], 60)  # noqa: B023
        return {"preset": with_preset - before, "edits": subject.peak_mib() - with_preset}
