"""The demo's script. Each act waits for what it claims, so the demo succeeds only if it all happened."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from kthena.api import names
from kthena.api.names import MODEL_SERVING
from kthena.api.problems import UserError
from kthena.cli.output import printable
from kthena.cli.status_text import pod_tree
from kthena.cli.status_view import Overview
from kthena.client.client import ApiError
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.k8s.objects import Object, clone, find_condition
from kthena.manifests.files import Manifests
from kthena.plugins.registry import Registry
from kthena.sandbox.binaries import find_binaries
from kthena.sandbox.cluster import Sandbox
from kthena.sandbox.pod_status import MISSING_IMAGE
from kthena.state.pods import PodView, view_pod

TIME_LIMIT_SECONDS = 55
_SET_BY_SERVER = ("uid", "resourceVersion", "creationTimestamp", "generation", "managedFields", "ownerReferences")
_STAGED = "progressive-rollout"
# The waits that suit a real model would outlast the demo.
_SHORT_WAITS = {"drainSeconds": 0.5, "pauseSeconds": 1}
_SHORT_TIMEOUT = {"stageTimeoutSeconds": 3, "onTimeout": "Rollback"}

Show = Callable[[Sequence[str], Overview], None]


def run_tour(manifests: Manifests, registry: Registry, controller_flags: Sequence[str]) -> None:
    find_binaries()
    started = time.monotonic()
    print("Starting etcd, the API server, the scheduler and the controller. The GPU nodes are simulated.", flush=True)
    with Sandbox(registry, nodes=16, start_seconds=0.7, stop_seconds=0.3) as box:
        box.start_controller(*controller_flags)
        try:
            with _screen() as show:
                _Tour(box, manifests, show, started + TIME_LIMIT_SECONDS).play()
        except ApiError as error:
            raise UserError(f"The API server refused: {error}") from None
    print(f"All of it happened, in {time.monotonic() - started:.0f} s. `kthena sandbox` starts one to play with.")


@contextmanager
def _screen() -> Iterator[Show]:
    if sys.stdout.isatty():
        with Live(console=Console(), auto_refresh=False) as live:
            yield lambda story, overview: live.update(
                Group(
                    *(Text(printable(line), "bold" if line is story[-1] else "dim") for line in story),
                    pod_tree(overview),
                ),
                refresh=True,
            )
        return
    shown: dict[str, str] = {}

    def print_changes(story: Sequence[str], overview: Overview) -> None:
        lines = {line: line for line in story}
        for group in overview.groups_json():
            for pod in (pod for role in group["roles"] for pod in role["pods"]):
                lines[pod["name"]] = f"  {pod['name']}  {pod['state']}  {pod['image']}"
        lines["progress"] = f"  {overview.progress()}"
        for key, line in lines.items():
            if shown.get(key) != line:
                print(printable(line), flush=True)
        shown.update(lines)

    yield print_changes


class _Tour:
    def __init__(self, box: Sandbox, manifests: Manifests, show: Show, deadline: float) -> None:
        self._box, self._show, self._deadline = box, show, deadline
        self._others = manifests.others
        self._manifest: Object = clone(manifests.servings[0].value)
        self._name: str = self._manifest["metadata"]["name"]
        self._namespace: str = self._manifest["metadata"].get("namespace", "default")
        self._story: list[str] = []

    def play(self) -> None:
        overview = self._come_up()
        self._heal(overview)
        overview = self._roll_out()
        if overview.record.steering:
            self._roll_back(overview)
        self._show(self._story, self._look())

    def _come_up(self) -> Overview:
        template = self._manifest["spec"]["template"]
        note = ""
        if template.get("restartGracePeriodSeconds", 0) > 1:
            template["restartGracePeriodSeconds"], note = 1, ", with its grace period cut to 1 s"
        self._story.append(f"1. Applying the ModelServing {self._name}{note}.")
        if self._configure_stages(_SHORT_WAITS):
            waits = " and ".join(f"{key}: {seconds}" for key, seconds in _SHORT_WAITS.items())
            self._story.append(f"   To be quick, {_STAGED} gets {waits}.")
        for obj in (*self._others, self._manifest):
            metadata = {key: value for key, value in obj.get("metadata", {}).items() if key not in _SET_BY_SERVER}
            namespace = metadata.get("namespace", self._namespace)
            self._box.api.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}})
            try:
                self._box.api.apply(obj | {"metadata": metadata}, namespace)
            except (LookupError, ApiError) as error:
                if obj is self._manifest:
                    raise
                self._story.append(f"   Skipped {obj['kind']} {metadata.get('name')}: {error}")
        overview = self._until("the groups to come up", lambda now: now.rolled_out)
        self._story.append(f"   All {len(overview.groups)} groups are ready.")
        return overview

    def _heal(self, overview: Overview) -> None:
        before = _pods(overview)
        if not before:
            raise UserError(f"{self._name} has no pods, so there is nothing to show.")
        victim = min(before.values(), key=lambda pod: (pod.name.endswith("-0"), pod.name))
        self._story.append(
            f"2. The {'pod' if victim.name.endswith('-0') else 'worker'} {victim.name} runs out of memory."
        )
        self._box.crash(victim.name, self._namespace, exit_code=137, reason="OOMKilled")
        if overview.serving["spec"]["recoveryPolicy"] == "None":
            self._box.api.patch(POD, victim.name, {"status": {"phase": "Failed"}}, self._namespace, "status")
        healed = self._until(
            "the rebuild",
            lambda now: now.rolled_out and victim.uid not in _pods(now) and len(_pods(now)) == len(before),
        )
        kept = len(before.keys() & _pods(healed).keys())
        self._story.append(f"   Rebuilt {len(before) - kept} of {len(before)} pods. The other {kept} never stopped.")

    def _roll_out(self) -> Overview:
        self._story.append("3. Rolling out a new image.")
        old = self._look().record.update
        self._set_images("next")
        shares, promoted = [0], set[str]()

        def rolled_out(now: Overview) -> bool:
            if now.failure:
                raise UserError(f"The rollout failed: {now.failure}")
            if now.record.update == old:
                return False
            share = sum(each["traffic"] or 0 for each in now.revisions() if each["revision"] == now.record.update)
            if share > shares[-1]:
                shares.append(share)
            if (check := now.steering.check) and check not in promoted:
                promoted.add(check)
                self._story.append(f"   Its checks have no real server to judge, so stage {check} is promoted.")
                self._request("promote", now)
            return now.rolled_out

        overview = self._until("the rollout", rolled_out)
        updated = sum(pod.body["spec"]["containers"][0]["image"].endswith("-next") for pod in _pods(overview).values())
        if not updated:
            raise UserError("No pod got the new image. Does the partition protect them all?")
        self._story.append(f"   Rolled out: {updated} pods run the new image.")
        if overview.record.routed:
            if len(shares) == 1:
                raise UserError("The new image got no traffic.")
            self._story.append(f"   Its share of the traffic went {' -> '.join(f'{each}%' for each in shares)}.")
        return overview

    def _roll_back(self, good: Overview) -> None:
        times_out = self._configure_stages(_SHORT_TIMEOUT)
        note = f", with the stage timeout cut to {_SHORT_TIMEOUT['stageTimeoutSeconds']} s" if times_out else ""
        self._story.append(f"4. Rolling out an image that cannot be pulled{note}.")
        self._set_images(MISSING_IMAGE)
        if not times_out:
            bad = self._until("the bad image to show", lambda now: any(pod.cause for pod in _pods(now).values()))
            self._story.append("   Aborting the rollout.")
            self._request("abort", bad)

        def restored(now: Overview) -> bool:
            settled = not now.steering.summary and all(pod.ready for pod in _pods(now).values())
            return bool(now.failure) and settled and _spread(now) == _spread(good)

        overview = self._until("the rollback", restored)
        kept = len(_pods(good).keys() & _pods(overview).keys())
        self._story.append(f"   {overview.failure}")
        self._story.append(f"   The last good image is back in full. {kept} of {len(_pods(good))} pods never stopped.")

    def _configure_stages(self, config: Object) -> bool:
        """Says whether the manifest has stages to configure."""
        entries = [entry for entry in self._manifest["spec"].get("plugins") or () if entry["name"] == _STAGED]
        for entry in entries:
            entry["config"] = (entry.get("config") or {}) | config
        return bool(entries)

    def _request(self, verb: str, overview: Overview) -> None:
        request = {names.ROLLOUT_REQUEST: f"{verb} {overview.record.update} {time.time()}"}
        self._box.api.patch(MODEL_SERVING, self._name, {"metadata": {"annotations": request}}, self._namespace)

    def _set_images(self, suffix: str) -> None:
        roles = clone(self._manifest["spec"]["template"]["roles"])
        for role in roles:
            for template in filter(None, (role["entryTemplate"], role.get("workerTemplate"))):
                engine = template["spec"]["containers"][0]
                engine["image"] = f"{engine['image'].partition('@')[0]}-{suffix}"
        spec = {"template": {"roles": roles}, "plugins": self._manifest["spec"].get("plugins")}
        self._box.api.patch(MODEL_SERVING, self._name, {"spec": spec}, self._namespace)

    def _look(self) -> Overview:
        api = self._box.api
        serving = api.get(MODEL_SERVING, self._name, self._namespace)
        assert serving is not None
        record = api.get(CONFIG_MAP, names.record_name(self._name), self._namespace)
        return Overview.of(serving, map(view_pod, self._box.pods(self._name, self._namespace)), record)

    def _until(self, what: str, happened: Callable[[Overview], bool]) -> Overview:
        while True:
            overview = self._look()
            self._show(self._story, overview)
            if happened(overview):
                return overview
            if time.monotonic() > self._deadline:
                ready = find_condition(overview.serving, "Ready") or {}
                waiting = overview.steering.waiting
                cause = overview.failure or waiting or ready.get("message") or overview.progress()
                raise UserError(f"The demo ran out of time waiting for {what}: {cause}")
            time.sleep(0.1)


def _spread(overview: Overview) -> dict[str, Object]:
    return {each["revision"]: each for each in overview.revisions()}


def _pods(overview: Overview) -> dict[str, PodView]:
    return {pod.uid: pod for pod in overview.pods}
