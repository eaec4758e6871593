"""Shorthands for tests that script the simulated cluster."""

from kthena import find_condition
from kthena.client.client import ApiError
from kthena.k8s.kinds import POD
from tests.simulation.cluster import FaultyClient, Simulation
from tests.support.site import image
from tests.support.specs import role, serving, template


def running(manifest):
    simulation = Simulation()
    simulation.server.apply(manifest)
    simulation.settle()
    return simulation


def version(name, **spec):
    return serving(role(pod=template(name)), **spec)


def images(simulation):
    return {int(name.split("-")[1]): image(pod) for name, pod in simulation.server.pods.items()}


def passes(simulation, count):
    writes = []
    for _ in range(count):
        simulation.caches.deliver()
        writes += simulation.reconcile()
        simulation.run_nodes()
    return writes


def refuse_creates(monkeypatch, refusal):
    create = FaultyClient.create

    async def guarded(self, kind, namespace, body, *, dry_run=False, **options):
        if kind == POD and (error := refusal(body["metadata"]["name"], dry_run)):
            raise error
        return await create(self, kind, namespace, body, dry_run=dry_run, **options)

    monkeypatch.setattr(FaultyClient, "create", guarded)


def refuse(monkeypatch, verb, kind):
    allowed = getattr(FaultyClient, verb)

    async def guarded(self, own, *arguments, **options):
        if own == kind:
            raise ApiError(403, "a policy denies it")
        return await allowed(self, own, *arguments, **options)

    monkeypatch.setattr(FaultyClient, verb, guarded)


def uids(simulation, kind=POD):
    return {name: obj["metadata"]["uid"] for name, obj in simulation.server.objects[kind].items()}


def condition(simulation, name):
    return find_condition({"status": simulation.status}, name)


def each_state(simulation, *, restarting=False):
    """Runs until all is at rest, and stops after each move of the controller. The clock runs when nothing else does."""
    for _ in range(500):
        simulation.quiesce()
        yield
        if restarting:
            simulation.restart()
            simulation.quiesce()
        if not simulation.run_nodes():
            if simulation.result.again_in is None:
                return
            simulation.server.now += simulation.result.again_in
    raise AssertionError(f"it does not settle: {simulation.status}")
