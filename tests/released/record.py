"""Records a release: `python -m tests.released.record`, in a checkout of it that is installed.

It writes a folder named after the commit. A folder is never edited afterwards.
"""

import json
import subprocess
import tempfile
import time
from pathlib import Path

from kthena import MODEL_SERVING
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION, POD
from kthena.plugins.registry import Registry
from kthena.testing import Sandbox
from tests.builtin.serving_bench import DEPLOYMENT, GATEWAY, other, picker, route
from tests.released.states import outcome, perform
from tests.released.surface import surface
from tests.support.plugins import CLASSES, FLAGS
from tests.support.site import Site
from tests.support.specs import BY_ROLE, plugin, role, rolling, serving, template

# Nothing says when a controller is done, so the recorder takes this much calm for it. The tests need not.
CALM_SECONDS = 4


def staged(image, *, replicas=4, **config):
    stages = plugin("progressive-rollout", **{"stepPercent": 25, "drainSeconds": 0.1} | config)
    return serving(role(workers=1, pod=template(image)), replicas=replicas, plugins=[stages, route()])


def with_spec_of(manifest):
    return {"patch": {"spec": manifest["spec"]}}


def start_pickers(site):
    for each in site.list(DEPLOYMENT):
        counts = {"replicas": 1, "readyReplicas": 1, "availableReplicas": 1}
        status = {"observedGeneration": each["metadata"]["generation"], **counts}
        site.patch(DEPLOYMENT, each["metadata"]["name"], {"status": status}, "status")


# Each brings a namespace into its state, and gives the steps that go on from there.


def mid_canary(site):
    site.up(staged("app:v1"))
    site.apply(staged("app:v2", pauseSeconds=3600))
    site.condition("RolledOut", "Unknown", "Pausing")
    return [{"lose": "llm-0-server-0-1"}, {"rollout": "promote"}, with_spec_of(staged("app:v2"))]


def mid_drain(site):
    site.up(staged("app:v1", replicas=2))
    site.apply(staged("app:v2", replicas=2, drainSeconds=3600))
    return [with_spec_of(staged("app:v2", replicas=2))]


def rolled_back(site):
    site.up(staged("app:v1"))
    site.apply(staged("missing:v2", stageTimeoutSeconds=2))
    site.condition("RolledOut", False, "RolledBack")
    return [{"lose": "llm-1-server-0-0"}, {"patch": {"spec": {"replicas": 5}}}]


def partitioned(site):
    def version(image, partition):
        strategy = rolling(partition=partition)
        chain = [plugin("stamp", value=image)]
        return serving(role(workers=1, pod=template(image)), replicas=4, rolloutStrategy=strategy, plugins=chain)

    site.up(version("app:v1", 2))
    site.apply(version("app:v2", 2))
    return [{"lose": "llm-0-server-0-1"}, with_spec_of(version("app:v2", 1)), with_spec_of(version("app:v2", 0))]


def mid_surge(site):
    strategy = rolling(maxSurge=1, maxUnavailable=0)
    site.up(serving(replicas=3, rolloutStrategy=strategy))
    site.apply(serving(role(pod=template("unready:v2")), replicas=3, rolloutStrategy=strategy))
    calm(site)
    site.set_ready("llm-3-server-0-0")
    return [{"ready": f"llm-{group}-server-0-0"} for group in (2, 1, 0)]


def mid_role_rollout(site):
    def version(image):
        return serving(role("prefill"), role("decode", 2, pod=template(image)), rolloutStrategy=BY_ROLE)

    site.up(version("app:v1"))
    site.apply(version("unready:v2"))
    return [{"ready": f"llm-0-decode-{replica}-0"} for replica in (1, 0)]


def back_off(site):
    """Seven rebuilds, so the next is 128 s away: longer than a test looks."""
    site.up(serving(role(workers=1), replicas=2))
    victim = "llm-0-server-0-1"
    for _ in range(7):
        before = site.uids()[victim]
        site.crash(victim)
        site.until(lambda: site.uids().get(victim, before) != before, timeout=90, every=0.2)  # noqa: B023
        calm(site, 1)
    site.crash(victim)
    return [{"ready": victim}, {"lose": "llm-1-server-0-0"}]


def with_a_picker(site):
    def version(image, **config):
        roles = (role(name, pod=template(image)) for name in ("prefill", "decode"))
        stages = plugin("progressive-rollout", stepPercent=50, drainSeconds=0.1, **config)
        return serving(*roles, replicas=2, plugins=[route(), picker(), stages])

    site.apply(other(GATEWAY, "gw"))
    site.up(version("app:v1"))
    calm(site)
    start_pickers(site)
    site.apply(version("app:v2", pauseSeconds=3600))
    calm(site)
    start_pickers(site)
    site.condition("RolledOut", "Unknown", "Pausing")
    return [{"lose": "llm-0-decode-0-0"}, with_spec_of(version("app:v2"))]


def warmed_up(site):
    """The hook's folder is gone afterwards, so a release that forgot its success would fail it."""
    with tempfile.TemporaryDirectory() as folder:
        site.up(serving(role(workers=1), replicas=2, plugins=[plugin("async-gate", folder=folder), plugin("routed")]))
        calm(site)
    return [{"patch": {"spec": {"replicas": 1}}}]


STATES = (
    mid_canary,
    mid_drain,
    rolled_back,
    partitioned,
    mid_surge,
    mid_role_rollout,
    back_off,
    with_a_picker,
    warmed_up,
)


def calm(site, seconds=CALM_SECONDS):
    seen = None
    while seen != (seen := [site.get(), site.list(POD), site.list(CONFIG_MAP)]):
        time.sleep(seconds)


def objects(site, registry):
    plugins = [each.plugin for each in registry.all() if each.plugin]
    written = {kind for each in plugins for kind in each.writes if kind.namespaced}
    core = [MODEL_SERVING, GATEWAY, CONTROLLER_REVISION, CONFIG_MAP]
    for kind in [*core, *sorted(written - {*core}, key=lambda kind: (kind.resource, kind.version)), POD]:
        for each in site.list(kind):
            if kind in (POD, MODEL_SERVING):
                del each["metadata"]["managedFields"]
            yield {"apiVersion": kind.api_version, "kind": kind.kind} | each


def record(site, registry, reach):
    steps = reach(site)
    calm(site)
    uids, history = site.uids(), site.history()
    state = {"at": round(time.time()), "namespace": site.namespace, "outcome": outcome(site, uids), "then": []}
    state["objects"] = list(objects(site, registry))
    for step in steps:
        perform(site, step)
        calm(site)
        state["then"].append({"step": step, "outcome": outcome(site, uids), "created": history.created().total()})
    return state


def as_text(state):
    """One line for each object and each step."""

    def lines(value):
        return "[\n" + ",\n".join(map(json.dumps, value)) + "\n]" if isinstance(value, list) else json.dumps(value)

    return "{\n" + ",\n".join(f'"{key}": {lines(value)}' for key, value in state.items()) + "\n}\n"


def main():
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], text=True).strip()
    folder, registry = Path(__file__).with_name(commit), Registry(CLASSES)
    folder.mkdir()
    with Sandbox(registry) as box:
        box.start_controller(*FLAGS)
        (folder / "surface.txt").write_text("".join(f"{fact}\n" for fact in sorted(surface(box))))
        for reach in STATES:
            site = Site(box)
            (folder / f"{reach.__name__.replace('_', '-')}.json").write_text(as_text(record(site, registry, reach)))
            site.close()


if __name__ == "__main__":
    main()
