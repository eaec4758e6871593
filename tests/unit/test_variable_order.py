"""A template's variables can use those that the controller and the plugins add."""

import pytest

from kthena import Plugin, containers, hookimpl, set_env
from kthena.api import names
from kthena.k8s.kinds import CONFIG_MAP, CONTROLLER_REVISION
from kthena.render import blueprint
from kthena.testing import render
from tests.simulation.scenarios import running, uids
from tests.support.site import image
from tests.support.specs import plugin, role, serving, template

OURS = ["GROUP_SIZE", "ENTRY_ADDRESS", "WORKER_INDEX"]


def env(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def order(container):
    return [entry["name"] for entry in container["env"]]


class Leader(Plugin):
    @hookimpl
    def on_pod_create(self, pod):
        for each in containers(pod, init=True):
            set_env(each, "LEADER", "$(ENTRY_ADDRESS)")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("tcp://$(ENTRY_ADDRESS):1", [*OURS, "A", "B", "LEADER"]),
        ("$$$(WORKER_INDEX)", [*OURS, "A", "B", "LEADER"]),
        ("$(LEADER)", ["A", "ENTRY_ADDRESS", "LEADER", "B", "GROUP_SIZE", "WORKER_INDEX"]),
        *[
            (plain, ["A", "B", *OURS, "LEADER"])
            for plain in ("$$(ENTRY_ADDRESS)", "$$(LEADER)", "$ENTRY_ADDRESS", "$(GROUP_SIZE", "$(A)", "$(" * 50_000)
        ],
    ],
    ids=lambda value: str(value)[:20],
)
def test_ours_move_ahead_only_where_they_are_referred_to(value, expected):
    own = env(A="1", B=value)
    pod = template(
        env=own, pod={"initContainers": [{"name": "a", "image": "a", "env": own}, {"name": "b", "image": "b"}]}
    )

    (made,) = render(serving(role(pod=pod), plugins=[plugin("leader")]), {"leader": Leader}).pods

    assert list(map(order, containers(made, init=True))) == [expected, [*OURS, "LEADER"], expected]


@pytest.mark.parametrize(
    ("written", "value", "expected"),
    [
        (env(A="$(X)", B="1", C="$(B)", D="1"), "$(C)", "BCXAD"),
        (env(A="$(X)"), "$(A)", "AX"),
        (env(B="1", A="$(X)$(B)") + env(B="2"), "$(B)", "BABX"),
        (env(X="old", A="1", B="1"), "$(B)", "BXA"),
        (env(A="$(X)", X="old"), "new", "XA"),
    ],
    ids=["made-from-others", "cycle", "listed-twice", "overwritten", "overwritten-and-used"],
)
def test_set_env_breaks_no_value_that_expands(written, value, expected):
    container = {"env": written}
    set_env(container, "X", value, overwrite=True)
    assert "".join(order(container)) == expected


@pytest.mark.parametrize("taken_over", [False, True])
def test_pods_with_ours_last_are_kept_and_can_be_updated_in_place(monkeypatch, taken_over):
    def model(tag):
        pod = template(f"app:{tag}", env=env(MASTER="$(ENTRY_ADDRESS)"))
        return serving(role(workers=1, pod=pod), plugins=[plugin("stamp", value="a"), plugin("in-place-update")])

    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(blueprint, "references", lambda _: [])
        simulation = running(model("v1"))
    server, before = simulation.server, uids(simulation)
    assert {order(pod["spec"]["containers"][0])[0] for pod in server.pods.values()} == {"MASTER"}
    if taken_over:
        server.remove(CONTROLLER_REVISION, *server.objects[CONTROLLER_REVISION])
        server.remove(CONFIG_MAP, names.record_name("llm"))

    simulation.restart()
    assert not [each for each in simulation.quiesce() if " Pod " in each]
    server.apply(model("v2"))
    simulation.quiesce()

    assert uids(simulation) == before and set(map(image, server.pods.values())) == {"app:v2"}
