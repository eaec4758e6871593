"""The real planner over a cluster in memory, where time passes and pods start, fail and end only when told to."""

from collections import Counter
from itertools import count
from typing import NamedTuple

from kthena import Check, Label, Plugin, find_condition, hookimpl
from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP, POD
from kthena.k8s.times import format_time
from kthena.offline.simulator import Simulator
from kthena.plan.cache import Cache
from kthena.plan.planner import plan
from kthena.plugins.registry import Registry
from kthena.sandbox.pod_status import MISSING_IMAGE, UNREADY_IMAGE, running_status, waiting_status
from kthena.state.record_format import decode
from kthena.state.snapshot import Outcome, Outcomes
from tests.support.site import image
from tests.support.specs import plugin, role, rolling, serving, template

STRATEGIES = ("availability", "resourceUtil")


class Routed(Plugin):
    """It says nothing of drains, so it gets the default."""

    routes_traffic = True


class Judge(Plugin):
    @hookimpl
    def check_rollout(self):
        raise AssertionError("the bench answers for it")


class Moment(NamedTuple):
    """Groups by image."""

    existing: Counter
    ready: Counter
    serving: Counter


def staged(image="A", replicas=5, *, partition=None, also=("routed",), **config):
    plugins = [plugin("progressive-rollout", **{"stepPercent": 20} | config), *map(plugin, also)]
    strategy = {"rolloutStrategy": rolling(partition=partition)} if partition else {}
    return serving(role(pod=template(image)), replicas=replicas, plugins=plugins, **strategy)


class Bench(Simulator):
    def __init__(self, manifest, plugins=None):
        self._registry = Registry({"routed": Routed, "judge": Judge, **(plugins or {})}, defaults=())
        super().__init__(self._registry, 1_800_000_000)
        self.annotations, self.verdict, self.refusal, self.forgetful = {}, Check(True), None, False
        self.moments, self.made, self.warnings, self._requests = [], [], [], count()
        self.edit(manifest)
        self.run()
        self.forget_history()

    def forget_history(self):
        self.moments, self.made, self.warnings = [self.moment()], [], []

    # What users do

    def edit(self, manifest):
        self.manifest = manifest
        self.apply(manifest | {"metadata": manifest["metadata"] | {"annotations": self.annotations}})
        return self

    def scale(self, replicas):
        return self.edit(self.manifest | {"spec": self.manifest["spec"] | {"replicas": replicas}})

    def annotate(self, key, value):
        self.annotations = self.annotations | {key: value}
        return self.edit(self.manifest)

    def ask(self, verb):
        return self.annotate(names.ROLLOUT_REQUEST, f"{verb} {self.record.update} {next(self._requests)}")

    def lose_record(self):
        self.world.remove(CONFIG_MAP, names.record_name("llm"))
        self.cache, self.outcomes = Cache(self._registry), Outcomes()

    def set_ready(self, name, ready):
        body = self.world.body(POD, name)
        self._put(POD, body | {"status": running_status(body, ready=ready)})

    def fail(self, name):
        body = self.world.body(POD, name)
        self._put(POD, body | {"status": waiting_status(body, "ImagePullBackOff")})

    # What happens

    def reconcile(self):
        """Plans until a plan has nothing to do."""
        if self.forgetful:
            self.cache, self.outcomes = Cache(self._registry), Outcomes()
        for _ in range(50):
            self.plan = made = plan(self.snapshot(), self.cache)
            if made.dry_run:
                self.outcomes.dry_runs[made.dry_run.key] = Outcome(self.now, error=self.refusal)
                continue
            self.warnings += self.carry_out(made, self.verdict)
            if not made.writes and not made.effects.calls:
                return self
            self.moments.append(self.moment())
        raise AssertionError(f"the planner never rests: {[str(write) for write in made.writes]}")

    def _write(self, write):
        if write.kind == POD and write.verb == "delete":
            body = self.world.body(POD, write.name)
            body["metadata"]["deletionTimestamp"] = format_time(self.now + 1e6)
            return self._put(POD, body)
        if write.kind == POD and write.verb == "create":
            self.made.append(image(write.body))
        return super()._write(write)

    def move_pods(self, limit=None):
        """Ends the terminating pods and starts the new ones. Says whether there were any."""
        due = [pod for pod in self.world.pods() if pod.terminating or not pod.ready_changed][:limit]
        for pod in due:
            body = pod.body
            if pod.terminating:
                self.world.remove(POD, pod.name)
            elif MISSING_IMAGE in image(body):
                self.fail(pod.name)
            else:
                self.set_ready(pod.name, UNREADY_IMAGE not in image(body))
        return bool(due)

    def run(self, seconds=1e5, until=lambda: False):
        """Runs for that long, or until nothing more will happen. Time passes only as the planner asks to be woken."""
        end = self.now + seconds
        while self.reconcile() and not until():
            if self.move_pods():
                continue
            if self.plan.effects.wake_at is None or self.plan.effects.wake_at > end:
                break
            self.now = self.plan.effects.wake_at
        return self

    def wait(self, seconds):
        end = self.now + seconds
        self.run(seconds)
        self.now = end
        return self

    # What can be seen

    @property
    def record(self):
        return decode(self.world.body(CONFIG_MAP, names.record_name("llm")))

    @property
    def summary(self):
        return self.record.steering.summary.partition(" on ")[0]

    @property
    def condition(self):
        return find_condition(self.serving, "RolledOut")

    @property
    def reason(self):
        return self.condition["reason"]

    @property
    def groups(self):
        return dict(self.moment().existing)

    def uids(self):
        return {pod.name: pod.uid for pod in self.world.pods()}

    def moment(self):
        groups = {}
        for pod in self.world.pods():
            sent = self.created[POD, pod.name]
            groups.setdefault(sent["metadata"]["labels"][Label.GROUP_NAME], []).append((image(sent), pod))
        moment = Moment(Counter(), Counter(), Counter())
        for name, members in groups.items():
            images, pods = zip(*members, strict=True)
            assert len(set(images)) == 1, f"group {name} mixes {images}"
            moment.existing.update(images[:1])
            moment.ready.update(images[:1] * all(pod.ready for pod in pods))
            moment.serving.update(images[:1] * any(bool(pod.serving) for pod in pods))
        return moment

    def extremes(self):
        """The fewest groups in traffic, and the most in existence."""
        return min(each.serving.total() for each in self.moments), max(each.existing.total() for each in self.moments)
